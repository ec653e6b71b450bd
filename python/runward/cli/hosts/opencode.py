"""opencode, which has a setting for its shell."""

from __future__ import annotations

import json
import os
import re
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
    NO_SERVER,
    RULES_OF,
    Host,
    Request,
    Server,
    ShellRule,
    Wiring,
    directory,
    last_flag,
    last_server,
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
        draft.set(path, (*_ENTRY, "environment", RULES_OF), self.name)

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
        is_on = last_flag(settings, *_ENTRY, "enabled", default=True)
        server = last_server(map(_server_in, settings)) if is_on else NO_SERVER
        unasked = _unasked(settings)
        loophole = f"its rules here allow {unasked[0]}" if unasked else ""
        return Wiring(last_text(settings, "shell"), server, loophole)

    def caveats(self, project: Project) -> list[str]:
        return [
            f"runward's tools do not follow the rule that denies {pattern!r}, because of its"
            " wildcards. They are asked about, except under --auto."
            for pattern in self._denied(project)
            if _words_of(pattern) is None
        ]

    def shell_rules(self, project: Project) -> list[ShellRule]:
        every = map(_words_of, self._denied(project))
        return [ShellRule("deny", words) for words in every if words is not None]

    def _denied(self, project: Project) -> list[str]:
        """The patterns of commands that its shell may not run."""
        rules: dict[str, Any] = {}
        for document in map(Document, self._settings(project)):
            if isinstance(document.get("permission"), dict):
                given = document.get("permission", "bash")
                if isinstance(given, dict):
                    rules |= given
                elif isinstance(given, str):
                    rules = {"*": given}
        return [pattern for pattern, decision in rules.items() if decision == "deny"]


def _words_of(pattern: str) -> tuple[str, ...] | None:
    """The program and arguments in `git push *` or `git push*`. None for such as `cat *.env`."""
    words = [re.sub(r"^([\w-]+)\*$", r"\1", word) for word in pattern.split()]
    if words == ["*"]:
        return ()
    named = (*words[:1], *(word for word in words[1:] if word != "*"))
    return None if not named or re.search(r"[*?]", "".join(named)) else named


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
