"""What `up` has made of a stack: for `down`, which needs no stack file, and for the next `up`."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping
from typing import NamedTuple

from runward._base.errors import ConflictError, StorageError
from runward._base.files import publish, storing, take_lock
from runward._base.ops import Op
from runward._client.project import Project
from runward._client.routing import Client
from runward._model.results import Status
from runward._native import sha256

#: Names the ports that runward has given to a program outside a stack. Another `up` that inherits
#: them must not take them for the user's own.
EXPORTED_PORTS = "RUNWARD_PORT_VARIABLES"


class Member(NamedTuple):
    depends_on: list[str]
    #: The `after_stored` of its latest start. If there is no such run, that `up` was cut short.
    last_id: str | None = None
    #: The project's directory, and the stack file that the service came from.
    root: str = ""
    file: str = ""
    is_named_file: bool = False
    #: A caller who is held to a sandbox has named that file, so the owner may never have seen it.
    is_named_by_agent: bool = False
    #: The `PORT` that a Procfile took from the environment.
    inherited_port: int | None = None
    #: The name of its table, which its replicas share.
    group: str = ""
    #: Its latest runs, oldest first.
    run_ids: list[str] = []  # noqa: RUF012
    #: Of the latest run's request, as `changes` makes them.
    digests: Mapping[str, str] = {}
    #: Whether a sandbox limited the variables that it inherited, and whether a server started it.
    is_confined: bool = False
    is_from_server: bool = False
    #: The `NAME_PORT`s that have its port.
    port_variables: Mapping[str, str] = {}
    is_down: bool = False

    def project(self) -> Project:
        return Project(self.root, self.file, self.is_named_file)


class Manifest:
    """That of the client's workspace and account. Only the holder of its lock may change it."""

    def __init__(self, client: Client) -> None:
        whose = json.dumps([client.scope["account"], client.scope["workspace"]])
        stem = os.path.join(client.home, "stacks", sha256(whose.encode())[:32])
        self._path, self._lock = f"{stem}.json", f"{stem}.lock"

    def has_been_used(self) -> bool:
        return os.path.exists(self._lock)

    def stamp(self) -> tuple[int, int, int] | None:
        """It changes with each write, and is far cheaper than a read. None if there is no file."""
        try:
            found = os.stat(self._path)
        except OSError:
            return None
        return found.st_ino, found.st_mtime_ns, found.st_size

    def is_up(self) -> bool:
        return bool(self.read_up())

    def lock(self, deadline: float | None) -> Op[int]:
        """A descriptor. Until it is closed, no other `up` or `down` of this stack proceeds."""
        try:
            return (yield from take_lock(self._lock, deadline))
        except TimeoutError:
            message = "another up or down of this stack is under way"
            raise ConflictError(message, "Try again.") from None

    def read(self) -> dict[str, Member]:
        with storing(self._path):
            try:
                with open(self._path, "rb") as file:
                    return {
                        name: Member(**{key: each[key] for key in Member._fields if key in each})
                        for name, each in json.load(file)["services"].items()
                    }
            except FileNotFoundError:
                return {}
            except (ValueError, LookupError, TypeError, AttributeError):
                hint = "Remove it, and bring the stack up again: what runs is left alone."
                raise StorageError(f"{self._path} is damaged", hint) from None

    def read_up(self) -> dict[str, Member]:
        return {name: member for name, member in self.read().items() if not member.is_down}

    def write(self, members: Mapping[str, Member]) -> None:
        services = {name: member._asdict() for name, member in members.items()}
        publish(self._path, json.dumps({"services": services}).encode())

    def mark_down(self, members: Mapping[str, Member], names: Collection[str]) -> None:
        """They are remembered, so that a restart can find their file."""
        if names:
            down = {name: members[name]._replace(is_down=True, digests={}) for name in names}
            self.write({**members, **down})


def member_of(client: Client, run: Status) -> Member | None:
    """The service that this is a run of, if any."""
    if run.target != "local" or run.name is None:
        return None
    member = Manifest(client.within(run.workspace)).read().get(run.name)
    return member if member is not None and run.id in member.run_ids else None


def replicas_of(client: Client, name: str) -> list[str]:
    """Those of the service of this name in the client's workspace. It has none unless it is up."""
    members = Manifest(client).read_up()
    return [each for each, member in members.items() if member.group == name and each != name]


def port_entries(client: Client) -> list[str]:
    """`NAME_PORT=number` for each service of the client's workspace that is up."""
    members = Manifest(client).read_up().values()
    ports = {name: port for each in members for name, port in each.port_variables.items()}
    marked = ports | {EXPORTED_PORTS: " ".join(ports)} if ports else {}
    return [f"{name}={value}" for name, value in marked.items()]
