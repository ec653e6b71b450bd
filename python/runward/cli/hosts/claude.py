"""Claude Code, which puts `$CLAUDE_CODE_SHELL_PREFIX` before each line that it has allowed."""

from __future__ import annotations

import os
from fnmatch import fnmatchcase

from runward._base.errors import ConflictError
from runward._client.project import Project
from runward.cli.hosts import scripts
from runward.cli.hosts.documents import Document
from runward.cli.hosts.draft import SERVER, Draft
from runward.cli.hosts.host import (
    ACTING_TOOLS,
    NO_SERVER,
    OWN_SANDBOX,
    Host,
    Request,
    Wiring,
    directory,
    last_flag,
    last_server,
    last_text,
    server_in,
)
from runward.cli.hosts.scripts import Route, Write

_PREFIX = "CLAUDE_CODE_SHELL_PREFIX"
_ALL_TOOLS = f"mcp__{SERVER}"


class Claude(Host):
    name = "claude"

    def home(self) -> str:
        return directory("CLAUDE_CONFIG_DIR", "~/.claude")

    def _settings(self, project: Project | None) -> list[str]:
        """From the weakest to the strongest, which is the one that we edit."""
        paths = [os.path.join(self.home(), "settings.json")]
        if project:
            names = ("settings.json", "settings.local.json")
            paths += [os.path.join(project.root, ".claude", name) for name in names]
        return paths

    def _servers(self, project: Project | None) -> str:
        if project:
            return os.path.join(project.root, ".mcp.json")
        return os.path.join(directory("CLAUDE_CONFIG_DIR", "~"), ".claude.json")

    def set_up(self, draft: Draft, request: Request) -> None:
        settings = [draft.document(path) for path in self._settings(request.project)]
        path = settings[-1].path

        # Only a rule that asks holds in the modes that otherwise allow every tool.
        for tool in _unruled(settings[-1:]):
            draft.add(path, ("permissions", "ask"), tool)
        route = self._add_server(draft, request, self._servers(request.project), "mcpServers")
        self._update_local_servers(draft, request)

        own = scripts.unwrap(_prefix_in(settings), draft.folder)
        draft.set(path, ("env", _PREFIX), scripts.prefix(draft.write, route, own))

    def _add_server(self, draft: Draft, request: Request, path: str, *table: str) -> Route:
        route = self.add_server(draft, request, path, *table)
        # Or its first request may leave before the server has listed its tools.
        draft.set_default(path, (*table, SERVER, "alwaysLoad"), True)
        return route

    def _update_local_servers(self, draft: Draft, request: Request) -> None:
        """`claude mcp add` keeps an entry under the project's path, which wins over ours."""
        document = draft.document(self._servers(None))
        roots = [request.project.root] if request.project else document.get("projects", default={})
        for root in roots:
            table = ("projects", root, "mcpServers")
            if server_in(document, (*table, SERVER)).argv:
                try:
                    self._add_server(draft, request, document.path, *table)
                except ConflictError:
                    draft.notes.append(f"In {root}, claude keeps its own server named {SERVER}.")

    def route_once(self, write: Write, route: Route, folder: str) -> dict[str, str]:
        own = scripts.unwrap(os.environ.get(_PREFIX, ""), folder)
        return {_PREFIX: scripts.prefix(write, route, own)}

    def wiring(self, project: Project) -> Wiring:
        settings = [Document(path) for path in self._settings(project)]
        own, shared = (Document(self._servers(scope)) for scope in (None, project))
        entry, local = ("mcpServers", SERVER), ("projects", project.root)
        places = ((own, entry), (shared, entry), (own, (*local, *entry)))
        server = last_server(server_in(*place) for place in places)
        if SERVER in own.get(*local, "disabledMcpServers", default=[]):
            server = NO_SERVER

        unruled = _unruled(settings)
        loophole = f"no rule of its own covers {unruled[0]}" if unruled else ""
        return Wiring(_prefix_in(settings), server, loophole)

    def caveats(self, project: Project) -> list[str]:
        settings = [Document(path) for path in self._settings(project)]
        return [OWN_SANDBOX] if last_flag(settings, "sandbox", "enabled") else []


def _prefix_in(settings: list[Document]) -> str:
    return last_text(settings, "env", _PREFIX) or os.environ.get(_PREFIX, "")


def _unruled(settings: list[Document]) -> list[str]:
    """Our acting tools about which the user has decided nothing."""
    rules = [
        str(rule)
        for document in settings
        for decision in ("allow", "ask", "deny")
        for rule in document.get("permissions", decision, default=[])
        # A wider pattern was not written with these tools in mind.
        if str(rule).startswith(_ALL_TOOLS)
    ]
    tools = [f"{_ALL_TOOLS}__{name}" for name in ACTING_TOOLS]
    return [
        tool
        for tool in tools
        if not any(rule == _ALL_TOOLS or fnmatchcase(tool, rule) for rule in rules)
    ]
