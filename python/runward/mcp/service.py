"""The service as an agent needs it: programs that never wait for a person who is not there."""

from __future__ import annotations

import os
from collections.abc import Collection

from runward._ops import Json, Op
from runward._service import Service
from runward.mcp.settings import load_mcp_settings
from runward.targets.base import Operation, Target

_ALWAYS = [
    *(f"{tool}PAGER=cat" for tool in ("", "GIT_", "MAN", "GH_", "SYSTEMD_", "AWS_", "PSQL_")),
    "PYTHONUNBUFFERED=1",
]
_NO_PROMPTS = ["GIT_TERMINAL_PROMPT=0", "GCM_INTERACTIVE=never", "SSH_ASKPASS_REQUIRE=never"]
_TERMINAL = [
    # The host's own describes another terminal, if it has one at all.
    "TERM=xterm-256color",
    # The REPL of Python 3.13 indents again what is sent to it, and redraws its line at each key.
    "PYTHON_BASIC_REPL=1",
]
#: Tasks of both kinds share one environment, and a retry must give them the same again.
_FOR_TASKS = _ALWAYS + _NO_PROMPTS + _TERMINAL


class AgentService(Service):
    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        workspace: str = "default",
        *,
        allowed_targets: Collection[str] | None = None,
    ) -> None:
        super().__init__(home, workspace, allowed_targets=allowed_targets)
        self.mcp_settings = load_mcp_settings(self.home)

    def dispatch(self, target: Target, operation: Operation, request: Json) -> Op[Json]:
        if operation == "start":
            spec = self._with_deadline(request["spec"])
            extra = _TERMINAL if spec.get("stdin") == "pty" else _NO_PROMPTS
            request = request | {"spec": spec, "env_defaults": _ALWAYS + extra}
        elif operation == "start_batch":
            options = request["options"]
            options = options | {"defaults": self._with_deadline(options["defaults"])}
            request = request | {"options": options, "env_defaults": _FOR_TASKS}
        elif operation == "retry":
            request = request | {"env_defaults": _FOR_TASKS}
        return super().dispatch(target, operation, request)

    def _with_deadline(self, spec: Json) -> Json:
        timeout_s = self.mcp_settings.default_timeout_s
        return {"timeout_s": timeout_s} | spec if timeout_s else spec
