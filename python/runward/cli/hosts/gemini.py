"""Gemini CLI, which has no setting for its shell, and runs the first `bash` on its `PATH`."""

from __future__ import annotations

import os
import shutil

from runward._client.project import Project
from runward.cli.hosts import scripts
from runward.cli.hosts.documents import LINES, Document
from runward.cli.hosts.draft import SERVER, Draft
from runward.cli.hosts.host import (
    ACTING_TOOLS,
    OWN_SANDBOX,
    Host,
    Request,
    Wiring,
    directory,
    first_on_path,
    last_flag,
    last_server,
    server_in,
)
from runward.cli.hosts.scripts import Route, Write

_POLICY = f"""# Written by `runward setup gemini`, which overwrites it.
# Rules for run_shell_command do not cover these tools, so Gemini CLI asks about them in yolo mode,
# as it does in its other modes. Any rule of yours with a higher priority wins.
[[rule]]
mcpName = "{SERVER}"
toolName = [{", ".join(f'"{name}"' for name in ACTING_TOOLS)}]
decision = "ask_user"
modes = ["yolo"]
priority = 0
"""


class Gemini(Host):
    name = "gemini"

    def home(self) -> str:
        return os.path.join(directory("GEMINI_CLI_HOME", "~"), ".gemini")

    def _settings(self, project: Project | None) -> str:
        folder = os.path.join(project.root, ".gemini") if project else self.home()
        return os.path.join(folder, "settings.json")

    def _policy(self, project: Project | None) -> str:
        scope = os.path.basename(self.folder(project))
        return os.path.join(self.home(), "policies", f"runward-{scope}.toml")

    def set_up(self, draft: Draft, request: Request) -> None:
        project = request.project
        route = self.add_server(draft, request, self._settings(project), "mcpServers")
        draft.write(self._policy(project), _POLICY)

        starter = scripts.starter(draft.write, route, self.name, project.root if project else None)
        line = f'export PATH="{os.path.dirname(starter)}:$PATH"  # runward setup gemini'
        draft.add(_shell_profile(), (LINES,), line)
        if shutil.which(self.name) != starter:
            draft.notes.append("Start gemini from a new terminal, which will have the new PATH.")

    def route_once(self, write: Write, route: Route, folder: str) -> dict[str, str]:
        return first_on_path(scripts.shell(write, route))

    def wiring(self, project: Project) -> Wiring:
        scopes = (None, project)
        starters = (os.path.join(self.folder(scope), "start", self.name) for scope in scopes)
        # Another program of that name before ours would be started without us.
        is_reached = scripts.shell_of(shutil.which(self.name) or "") is not None
        on_path = (it for it in starters if os.path.dirname(it) in os.get_exec_path())
        shell = next(on_path, "") if is_reached else ""

        server = last_server(
            server_in(it, ("mcpServers", SERVER)) for it in self._in_force(project)
        )
        asks = any(os.path.exists(self._policy(scope)) for scope in scopes)
        return Wiring(shell, server, "" if asks else "its yolo mode would allow them")

    def _in_force(self, project: Project) -> list[Document]:
        return [Document(self._settings(scope)) for scope in (None, project)]

    def caveats(self, project: Project) -> list[str]:
        switches = (("security", "toolSandboxing"), ("tools", "sandbox"))
        is_on = any(last_flag(self._in_force(project), *keys) for keys in switches)
        return [OWN_SANDBOX] if is_on else []


def _shell_profile() -> str:
    """The file that the user's shell reads in each new terminal."""
    match os.path.basename(os.environ.get("SHELL", "bash")):
        case "bash":
            return os.path.expanduser("~/.bashrc")
        case "zsh":
            return os.path.join(directory("ZDOTDIR", "~"), ".zshrc")
        case "fish":
            return os.path.join(directory("XDG_CONFIG_HOME", "~/.config"), "fish", "config.fish")
        case _:
            return os.path.expanduser("~/.profile")
