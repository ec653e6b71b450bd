"""Claude Code, which puts `$CLAUDE_CODE_SHELL_PREFIX` before each line that it has allowed."""

from __future__ import annotations

import os
from fnmatch import fnmatchcase

from runward._client.project import Project
from runward.cli.hosts import scripts
from runward.cli.hosts.documents import Document
from runward.cli.hosts.draft import SERVER, Draft
from runward.cli.hosts.host import (
    ACTING_TOOLS,
    Host,
    Request,
    Wiring,
    directory,
    last_server,
    last_text,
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
        route = self.add_server(draft, request, self._servers(request.project), "mcpServers")

        own = scripts.unwrap(_prefix_in(settings), draft.folder)
        draft.set(path, ("env", _PREFIX), scripts.prefix(draft.write, route, own))

    def route_once(self, write: Write, route: Route, folder: str) -> dict[str, str]:
        own = scripts.unwrap(os.environ.get(_PREFIX, ""), folder)
        return {_PREFIX: scripts.prefix(write, route, own)}

    def wiring(self, project: Project) -> Wiring:
        settings = [Document(path) for path in self._settings(project)]
        servers = [Document(self._servers(scope)) for scope in (None, project)]
        unruled = _unruled(settings)
        loophole = f"no rule of its own covers {unruled[0]}" if unruled else ""
        return Wiring(_prefix_in(settings), last_server(servers, "mcpServers"), loophole)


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
