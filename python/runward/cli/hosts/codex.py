"""Codex, which has no setting for its shell, but gives each command the variables that we set."""

from __future__ import annotations

import ast
import glob
import itertools
import os
from collections.abc import Iterator

from runward._client.project import Project
from runward.cli.hosts import scripts
from runward.cli.hosts.documents import Document
from runward.cli.hosts.draft import SERVER, Draft
from runward.cli.hosts.host import (
    NO_SERVER,
    OWN_SANDBOX,
    RULES_OF,
    Host,
    Request,
    ShellRule,
    Wiring,
    directory,
    last_flag,
    last_server,
    last_text,
    server_in,
)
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
        draft.set(path, (*_ENTRY, "env", RULES_OF), self.name)
        if os.environ.get("CODEX_HOME"):
            draft.set(path, (*_ENTRY, "env", "CODEX_HOME"), self.home())
        draft.set_default(path, (*_ENTRY, "omit_tools_from"), ["deferred"])
        draft.set_default(path, (*_ENTRY, "default_tools_approval_mode"), "writes")
        # `required` would wait too, but Codex could then not start once runward was removed.
        draft.set_default(path, ("mcp_optional_startup_grace_ms",), _GRACE_MS)

        own = scripts.own_start_up_files(_variables_in(settings), draft.folder)
        for name, value in scripts.start_up_files(draft.write, route, own).items():
            draft.set(path, (*_VARIABLES, name), value)
        if request.project and not self._trusts(request.project):
            draft.notes.append("Codex will read these settings once you trust the project.")

    def route_once(self, write: Write, route: Route, folder: str) -> dict[str, str]:
        own = scripts.own_start_up_files(os.environ, folder)
        return scripts.start_up_files(write, route, own, only_with="CODEX_THREAD_ID")

    def _trusts(self, project: Project) -> bool:
        levels = Document(self._settings(None)[0])
        return bool(levels.get("projects", project.root, "trust_level") == "trusted")

    def _in_force(self, project: Project) -> list[Document]:
        return [Document(it) for it in self._settings(project if self._trusts(project) else None)]

    def wiring(self, project: Project) -> Wiring:
        settings = self._in_force(project)
        shell = _variables_in(settings).get("BASH_ENV", "")
        server = last_server(server_in(document, _ENTRY) for document in settings)
        if not last_flag(settings, *_ENTRY, "enabled", default=True):
            server = NO_SERVER

        if os.environ.get("RUNWARD_HOME") and not server.home:
            return Wiring(shell, server, "they do not get your $RUNWARD_HOME, or the policy in it")
        if self.shell_rules(project) and not last_text(settings, *_ENTRY, "env", RULES_OF):
            return Wiring(shell, server, "they do not follow its rules")
        return Wiring(shell, server)

    def caveats(self, project: Project) -> list[str]:
        is_open = last_text(self._in_force(project), "sandbox_mode") == "danger-full-access"
        unread = [it for it in self._rules(project) if isinstance(it, str)]
        return ([] if is_open else [OWN_SANDBOX]) + [
            f"runward's tools do not follow the rule at {place}, which is not written out in full."
            for place in unread
        ]

    def shell_rules(self, project: Project) -> list[ShellRule]:
        return [it for it in self._rules(project) if isinstance(it, ShellRule)]

    def _rules(self, project: Project) -> Iterator[ShellRule | str]:
        for folder in dict.fromkeys(self._folders(project)):
            for path in sorted(glob.glob(os.path.join(glob.escape(folder), "rules", "*.rules"))):
                yield from _rules_in(path)


def _rules_in(path: str) -> Iterator[ShellRule | str]:
    """Gives the place of a rule that cannot be read. The file is Starlark, a subset of Python."""
    try:
        with open(path, "rb") as file:
            tree = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError):
        yield path
        return

    for call in ast.walk(tree):
        if not isinstance(call, ast.Call) or ast.unparse(call.func) != "prefix_rule":
            continue
        given = dict(zip(("pattern", "decision"), call.args, strict=False))
        given |= {keyword.arg or "": keyword.value for keyword in call.keywords}
        try:
            decision = ast.literal_eval(given["decision"]) if "decision" in given else "allow"
            if decision == "allow":
                continue
            # Each word of a pattern may be a list of alternatives.
            pattern = ast.literal_eval(given["pattern"])
            choices = [
                map(str, word) if isinstance(word, list) else [str(word)] for word in pattern
            ]
        except (KeyError, TypeError, ValueError):
            yield f"{path}:{call.lineno}"
            continue
        for words in itertools.product(*choices):
            yield ShellRule("ask" if decision == "prompt" else "deny", words)


def _variables_in(settings: list[Document]) -> dict[str, str]:
    variables = dict(os.environ)
    for document in settings:
        given = document.get(*_VARIABLES, default={})
        variables |= {name: str(value) for name, value in given.items()}
    return variables
