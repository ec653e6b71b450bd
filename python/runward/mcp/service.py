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
#: Leaves the file as it is, and says so. It works with a shell or split into words.
_NO_EDITOR = "echo runward: there is no terminal, so no editor was opened on"


def _git_editor(setting: str, otherwise: str) -> str:
    """Git's variables outrank the user's files, as they must here, but also `git -c`."""
    return (
        f"edit() {{ e=$(git config --show-scope {setting} 2>/dev/null); case $e in"
        f" command*) e=${{e#command}};; *) e=${{{otherwise}}};; esac;"
        """ eval "${e:-:}" '"$@"'; }; edit"""
    )


_NO_PROMPTS = [
    "GIT_TERMINAL_PROMPT=0",
    "GCM_INTERACTIVE=never",
    "SSH_ASKPASS_REQUIRE=never",
    # Git opens this dialog whatever SSH_ASKPASS_REQUIRE says.
    "SSH_ASKPASS=",
    f"EDITOR={_NO_EDITOR}",
    f"VISUAL={_NO_EDITOR}",
    f"GIT_EDITOR={_git_editor('core.editor', 'EDITOR')}",
    f"GIT_SEQUENCE_EDITOR={_git_editor('sequence.editor', 'GIT_EDITOR')}",
]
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
