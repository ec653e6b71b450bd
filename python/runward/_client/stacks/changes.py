"""How a service's file has changed since it was started, and whether that calls for a new run.

Only what the file says is compared. So an owner and a sandboxed agent, whose requests differ in
what a server adds to them, leave each other's services alone.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

from runward._client.stacks.definition import StackFile
from runward._client.stacks.manifest import Member
from runward._client.stacks.variables import Request
from runward._model.fields import SIDE_COMMANDS
from runward._native import sha256
from runward._targets.local.sandbox import FIELDS as SANDBOX_FIELDS

_MAX_NAMED = 6


class Difference(NamedTuple):
    #: The fields, and as `$NAME` the variables, for which the service needs a new run.
    decisive: list[str]
    has_other_sandbox: bool
    #: Ports of other services that it does not know, and shows no need of.
    unknown_ports: list[str]

    def describe(self) -> str:
        return f"{listed(self.decisive)} changed"


def digests_of(request: Request, salt: str) -> dict[str, str]:
    """By field, and by variable as `$NAME`. A variable has two: as it is written, and as it is."""

    def digest(value: object) -> str:
        return sha256(json.dumps([salt, value]).encode())[:16]

    apart = ("env", "stack_env_files")
    digests = {name: digest(value) for name, value in request.spec.items() if name not in apart}
    for name in sorted({*request.variables, *request.as_written}):
        both = (request.as_written.get(name), request.variables.get(name))
        digests[f"${name}"] = " ".join("" if each is None else digest(each) for each in both)
    return digests


def compare(
    file: StackFile,
    name: str,
    request: Request,
    member: Member,
    port_variables: Collection[str],
    *,
    is_from_server: bool,
) -> Difference:
    """`port_variables` are the `NAME_PORT`s that the stack has or had."""
    before, now = member.digests, digests_of(request, member.run_ids[-1])
    is_confined_alike = member.is_confined == request.is_confined
    # A server or a sandbox gives `${PATH}` another value, which is no change to the file.
    inherits_alike = is_confined_alike and member.is_from_server == is_from_server
    position = -1 if inherits_alike and request.problem is None else 0

    def differs(key: str) -> bool:
        old, new = (each.get(key, "").split(" ")[position] for each in (before, now))
        return old != new

    changed = [key for key in {**before, **now} if differs(key)]
    ports = [key for key in changed if key[0] == "$" and key[1:] in port_variables]
    is_shielded = file.services[name].is_shielded
    harmless = [
        key
        for key in ports
        if not _needs(file, name, key[1:]) and (is_shielded or key not in before or key not in now)
    ]
    return Difference(
        [key for key in changed if key not in SANDBOX_FIELDS and key not in harmless],
        not is_confined_alike or not SANDBOX_FIELDS.isdisjoint(changed),
        [key for key in harmless if key in now and not is_shielded],
    )


def _needs(file: StackFile, name: str, variable: str) -> bool:
    """Whether the port is of a service that it depends on, or one of its commands names it."""
    if any(variable in file.services[each].port_variables for each in file.select([name])):
        return True
    fields = file.services[name].fields
    lines = [*fields.get("argv", ()), *(fields.get(key, "") for key in ("command", *SIDE_COMMANDS))]
    return any(variable in line for line in lines)


def listed(words: Sequence[str]) -> str:
    """As in "a, b and c"."""
    if len(words) > _MAX_NAMED:
        words = [*words[: _MAX_NAMED - 1], f"{len(words) - _MAX_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
