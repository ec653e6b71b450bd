"""Codex, which has no setting for its shell, but gives each command the variables that we set."""

from __future__ import annotations

import os

from runward._client.project import Project
from runward.cli.hosts import scripts
from runward.cli.hosts.documents import Document
from runward.cli.hosts.draft import SERVER, Draft
from runward.cli.hosts.host import Host, Request, Wiring, directory, last_server
from runward.cli.hosts.scripts import Route, Write

_VARIABLES = ("shell_environment_policy", "set")
_ENTRY = ("mcp_servers", SERVER)
_GRACE_MS = 10_000


class Codex(Host):
    name = "codex"

    def home(self) -> str:
        return directory("CODEX_HOME", "~/.codex")

    def _folders(self, project: Project | None) -> list[str]:
        return [self.home(), *([os.path.join(project.root, ".codex")] if project else [])]

    def _settings(self, project: Project | None) -> list[str]:
        return [os.path.join(folder, "config.toml") for folder in self._folders(project)]

    def set_up(self, draft: Draft, request: Request) -> None:
        settings = [draft.document(path) for path in self._settings(request.project)]
        path = settings[-1].path

        route = self.add_server(draft, request, path, "mcp_servers")
        draft.set_default(path, (*_ENTRY, "omit_tools_from"), ["deferred"])
        draft.set_default(path, (*_ENTRY, "default_tools_approval_mode"), "writes")
        # `required` would wait too, but Codex could then not start once runward was removed.
        draft.set_default(path, ("mcp_optional_startup_grace_ms",), _GRACE_MS)

        own = scripts.own_start_up_files(_variables_in(settings), draft.folder)
        for name, value in scripts.start_up_files(draft.write, route, own).items():
            draft.set(path, (*_VARIABLES, name), value)
        if request.project:
            draft.notes.append("Codex reads a project's settings only if you trust the project.")

    def route_once(self, write: Write, route: Route, folder: str) -> dict[str, str]:
        own = scripts.own_start_up_files(os.environ, folder)
        return scripts.start_up_files(write, route, own)

    def wiring(self, project: Project) -> Wiring:
        settings = [Document(path) for path in self._settings(project)]
        shell = _variables_in(settings).get("BASH_ENV", "")
        return Wiring(shell, last_server(settings, "mcp_servers"))


def _variables_in(settings: list[Document]) -> dict[str, str]:
    variables = dict(os.environ)
    for document in settings:
        given = document.get(*_VARIABLES, default={})
        variables |= {name: str(value) for name, value in given.items()}
    return variables
