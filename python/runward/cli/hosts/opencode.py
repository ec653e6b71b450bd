"""opencode, which has a setting for its shell."""

from __future__ import annotations

import json
import os
from fnmatch import fnmatchcase
from typing import Any

from runward import _native
from runward._base.errors import InvalidArgumentError
from runward._client.project import Project, find_project
from runward.cli.hosts import scripts
from runward.cli.hosts.documents import Document
from runward.cli.hosts.draft import SERVER, Draft
from runward.cli.hosts.host import (
    ACTING_TOOLS,
    Host,
    Request,
    Server,
    Wiring,
    directory,
    last_text,
)
from runward.cli.hosts.scripts import Route, Write

_ENTRY = ("mcp", SERVER)
_INLINE = "OPENCODE_CONFIG_CONTENT"


class Opencode(Host):
    name = "opencode"

    def home(self) -> str:
        return os.path.join(directory("XDG_CONFIG_HOME", "~/.config"), "opencode")

    def _settings(self, project: Project | None) -> list[str]:
        """From the weakest to the strongest, which is the one that we edit."""
        paths = []
        for folder in (self.home(), *([project.root] if project else [])):
            both = [os.path.join(folder, name) for name in ("opencode.json", "opencode.jsonc")]
            paths += [path for path in both if os.path.lexists(path)] or both[:1]
        return paths

    def set_up(self, draft: Draft, request: Request) -> None:
        settings = [draft.document(path) for path in self._settings(request.project)]
        document, path = settings[-1], settings[-1].path

        server, route = self.plan_server(draft, request, _server_in(document))
        draft.set(path, (*_ENTRY, "type"), "local")
        draft.set(path, (*_ENTRY, "command"), server.argv)
        draft.set(path, (*_ENTRY, "environment", "RUNWARD_HOME"), server.home)

        # opencode allows every tool of an MCP server, unless a rule says otherwise.
        for tool in _unasked(settings):
            if isinstance(document.get("permission"), str):
                draft.set(path, ("permission",), {"*": document.get("permission")})
            # A key that the user's file also has would keep that file's earlier place.
            pattern = f"{tool}*" if request.project else tool
            draft.set(path, ("permission", pattern), "ask")

        own = scripts.unwrap(last_text(settings, "shell"), draft.folder)
        draft.set(path, ("shell",), scripts.shell(draft.write, route, own))

    def route_once(self, write: Write, route: Route, folder: str) -> dict[str, str]:
        settings = [Document(path) for path in self._settings(find_project())]
        try:
            inline = dict(json.loads(_native.read_jsonc(os.environ.get(_INLINE, ""))))
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"${_INLINE} is not a JSON object: {error}") from None

        own = scripts.unwrap(inline.get("shell") or last_text(settings, "shell"), folder)
        shell = json.dumps(scripts.shell(write, route, own))
        return {_INLINE: _native.edit_jsonc(os.environ.get(_INLINE, ""), [], "shell", shell)}

    def wiring(self, project: Project) -> Wiring:
        settings = [Document(path) for path in self._settings(project)]
        server = next(filter(None, (_server_in(it).argv for it in reversed(settings))), [])
        unasked = _unasked(settings)
        loophole = f"its rules here allow {unasked[0]}" if unasked else ""
        return Wiring(last_text(settings, "shell"), server, loophole)


def _server_in(document: Document) -> Server:
    address = document.get(*_ENTRY, "url", default="")
    words = document.get(*_ENTRY, "command", default=[address] if address else [])
    home = document.get(*_ENTRY, "environment", "RUNWARD_HOME", default="")
    return Server([str(word) for word in words], home)


def _unasked(settings: list[Document]) -> list[str]:
    """Our acting tools that would be allowed, although no rule names them."""
    rules: dict[str, Any] = {}
    for document in settings:
        for name, is_on in document.get("tools", default={}).items():
            rules[name] = "allow" if is_on else "deny"
        is_one_word = isinstance(word := document.get("permission"), str)
        rules |= {"*": word} if is_one_word else document.get("permission", default={})

    def is_unasked(tool: str) -> bool:
        # The last rule that matches is the one that holds.
        pattern = next((it for it in reversed(rules) if fnmatchcase(tool, it)), "")
        return not pattern.startswith(SERVER) and rules.get(pattern) not in ("ask", "deny")

    return [tool for name in ACTING_TOOLS if is_unasked(tool := f"{SERVER}_{name}")]
