"""What every host has in common."""

from __future__ import annotations

import os
import sys
import sysconfig
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from runward._base.errors import ConflictError, InvalidArgumentError, NotFoundError
from runward._client.project import Project
from runward._targets.settings import resolve_home
from runward.cli.hosts import scripts
from runward.cli.hosts.documents import ABSENT, Document, Keys
from runward.cli.hosts.draft import SERVER, Draft
from runward.cli.hosts.scripts import Route, Write

#: The tools of `mcp --agent` that are not read-only. A host's rules for its shell do not see them.
ACTING_TOOLS = ("run_start", "run_input", "run_restart", "run_stop", "stack_up", "stack_down")
#: Names the host whose rules for its shell `runward mcp` is to add to its policy.
RULES_OF = "RUNWARD_HOST_RULES"
OWN_SANDBOX = "Inside its own sandbox, a command runs under plain bash and is not listed."
#: Hosts expand these in a setting, or split at them, and have no way to escape them.
_SPECIAL = ("$", "`", "\\", '"', "{", ":", " -")


@dataclass(frozen=True)
class Request:
    """What `runward setup` was asked for."""

    #: None for all of the user's projects.
    project: Project | None
    sandbox: bool
    limits: Mapping[str, float]


class Server(NamedTuple):
    argv: list[str]
    #: The state directory, if the entry names one.
    home: str


NO_SERVER = Server([], "")


class Wiring(NamedTuple):
    """What a host's settings say, in the current project."""

    #: What the host runs in place of its shell. It may be empty.
    shell: str
    #: Our MCP server. Its command is empty if the host does not start it.
    server: Server
    #: Why the agent could use our tools to pass the host's rules unasked.
    loophole: str = ""


class ShellRule(NamedTuple):
    """One of the host's own rules against a command."""

    decision: Literal["ask", "deny"]
    #: A program and its first arguments. Empty for every command.
    words: tuple[str, ...]


class Host(ABC):
    #: Its command.
    name: ClassVar[str]

    @abstractmethod
    def home(self) -> str:
        """The directory of the user's own settings."""

    @abstractmethod
    def set_up(self, draft: Draft, request: Request) -> None: ...

    @abstractmethod
    def route_once(self, write: Write, route: Route, folder: str) -> dict[str, str]:
        """The variables that route the shell of one process of this host."""

    @abstractmethod
    def wiring(self, project: Project) -> Wiring: ...

    def caveats(self, project: Project) -> list[str]:
        """Sentences about what a set-up does not cover, given the host's other settings."""
        return []

    def shell_rules(self, project: Project) -> list[ShellRule]:
        """For a host that can be told to approve every tool, while its shell keeps these rules."""
        return []

    def folder(self, project: Project | None) -> str:
        """Where a set-up keeps its scripts. Removing runward or its state leaves them in place."""
        return os.path.join(self.home(), "runward", project.workspace if project else "user")

    def plan_server(self, draft: Draft, request: Request, old: Server) -> tuple[Server, Route]:
        """An entry that the user already has keeps its own options and its state directory."""
        program, *words = old.argv or [""]
        if (program and os.path.basename(program) != "runward") or words[:1] not in ([], ["mcp"]):
            problem = f"{self.name} has a server named {SERVER} that is not `runward mcp`"
            raise ConflictError(problem, "Rename or remove it. No file was changed.")

        options = [word for word in words[1:] if word not in ("--agent", "--sandbox")]
        if any(word.startswith(("--tools", "--tool-prefix")) for word in options):
            problem = f"{self.name}'s server named {SERVER} has its own choice of tools"
            raise ConflictError(problem, "Rename it, to keep both. No file was changed.")

        home = resolve_home(os.environ.get("RUNWARD_HOME") or old.home)
        sandbox = ["--sandbox"] if request.sandbox else []
        argv = [installed("runward"), "mcp", "--agent", *sandbox, *options]
        require_plain(argv[0], home, draft.folder)
        return Server(argv, home), route_for(self.name, home, request.limits)

    def add_server(self, draft: Draft, request: Request, path: str, *table: str) -> Route:
        """For the hosts whose entry has `command`, `args` and `env`."""
        document, keys = draft.document(path), (*table, SERVER)
        old = server_in(document, keys)
        server, route = self.plan_server(draft, request, old)

        draft.set(path, (*keys, "command"), server.argv[0])
        draft.set(path, (*keys, "args"), server.argv[1:])
        draft.set(path, (*keys, "env", "RUNWARD_HOME"), server.home)
        return route


def server_in(document: Document, keys: Keys) -> Server:
    entry = document.get(*keys, default={})
    address = entry.get("url") or entry.get("httpUrl") or ""
    program = document.get(*keys, "command", default=str(address))
    words = [str(word) for word in document.get(*keys, "args", default=[])]
    home = document.get(*keys, "env", "RUNWARD_HOME", default="")
    return Server([program, *words] if program or words else [], home)


def last_text(documents: list[Document], *keys: str) -> str:
    """The setting that holds, where later files override earlier ones."""
    return next(filter(None, (it.get(*keys, default="") for it in reversed(documents))), "")


def last_flag(documents: list[Document], *keys: str, default: bool = False) -> bool:
    given = (it for document in reversed(documents) if (it := document.get(*keys)) is not ABSENT)
    return bool(next(given, default))


def last_server(servers: Iterable[Server]) -> Server:
    return [NO_SERVER, *(server for server in servers if server.argv)][-1]


def directory(variable: str, default: str) -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get(variable) or default))


def installed(name: str) -> str:
    """The full path of one of our programs."""
    beside = os.path.dirname(os.path.realpath(sys.argv[0]))
    for place in (beside, sysconfig.get_path("scripts")):
        if os.access(path := os.path.join(place, name), os.X_OK) and os.path.isfile(path):
            return path
    raise NotFoundError(f"{name} is not in {beside}", "Install runward again.")


def route_for(host: str | None, home: str, limits: Mapping[str, float]) -> Route:
    variables = {"RUNWARD_HOME": home}
    if host:
        variables["RUNWARD_SHELL_HOST"] = host
    by_variable = {f"RUNWARD_SHELL_{name.upper()}": str(limit) for name, limit in limits.items()}
    return Route(installed("runward-shell"), variables, by_variable)


def require_plain(*paths: str) -> None:
    for path in paths:
        special = next((text for text in _SPECIAL if text in path), None)
        if special or not path.isprintable():
            what = repr(special) if special else "a character that does not print"
            hint = "Use a directory with a plainer name. No file was changed."
            raise InvalidArgumentError(f"hosts would misread {path}, which has {what}", hint)


def first_on_path(script: str) -> dict[str, str]:
    return {"PATH": os.pathsep.join([os.path.dirname(script), *os.get_exec_path()])}


def route_any(write: Write, route: Route, folder: str) -> dict[str, str]:
    """For a host that we do not know: it may look bash up on `PATH`, or run a shell by its path."""
    own = scripts.own_start_up_files(os.environ, folder)
    return first_on_path(scripts.shell(write, route)) | scripts.start_up_files(write, route, own)
