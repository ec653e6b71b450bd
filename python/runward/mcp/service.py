"""The service as an agent needs it: programs that never wait for a person who is not there."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from runward._ops import Op
from runward._service import Service
from runward.mcp.settings import load_mcp_settings
from runward.targets import operations
from runward.targets.base import Target
from runward.targets.operations import Operation, Reply, Request

if TYPE_CHECKING:
    from runward import _wire as wire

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

    def dispatch(
        self, target: Target, operation: Operation[Request, Reply], request: Request
    ) -> Op[Reply]:
        if operations.START.matches(request, operation):
            self._add_deadline(request["spec"])
            extra = _TERMINAL if request["spec"].get("stdin") == "pty" else _NO_PROMPTS
            request["env_defaults"] = _ALWAYS + extra
        elif operations.START_BATCH.matches(request, operation):
            self._add_deadline(request["options"]["defaults"], request["tasks"])
            request["env_defaults"] = _FOR_TASKS
        elif operations.RETRY.matches(request, operation):
            request["env_defaults"] = _FOR_TASKS
        return super().dispatch(target, operation, request)

    def _add_deadline(self, spec: wire.Spec, tasks: Sequence[wire.Spec] = ()) -> None:
        if timeout_s := self.mcp_settings.default_timeout_s:
            spec.setdefault("timeout_s", timeout_s)
            # Kept leftovers become a run, for which no caller can give a deadline.
            if any(each.get("leftovers") == "keep" for each in (spec, *tasks)):
                spec["leftovers_timeout_s"] = timeout_s
