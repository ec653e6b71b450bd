"""What a tool is, and what its handler is given."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypedDict, cast

from runward._base.errors import InvalidArgumentError
from runward._base.ops import Op
from runward._client.routing import Client, Ref
from runward._model.fields import PROGRAM, Field, unknown_argument
from runward._model.requests import Task
from runward.mcp.tools.coercion import coerce, coerce_all, decoded

#: No call lasts longer, since some clients give up at 60 s.
MAX_CALL_S = 50.0
#: Waits end this soon after a call began, which leaves time to read and to reply.
MAX_WAIT_S = MAX_CALL_S - 1
#: Gemini CLI adds this to every tool's schema, acts on it, and passes it on.
_HOSTS_OWN = "wait_for_previous"


class Annotations(NamedTuple):
    read_only: bool = False
    destructive: bool = False
    idempotent: bool = False
    open_world: bool = False


READS = Annotations(read_only=True, idempotent=True)
#: A program, or input to one, can do whatever its user can.
RUNS_CODE = Annotations(destructive=True, open_world=True)
STOPS = Annotations(destructive=True, idempotent=True)


class TaskList(NamedTuple):
    """The one argument that is a list of objects. Its handler checks each of them."""

    help: str
    #: The fields that the schema shows.
    item_fields: Mapping[str, Field]
    #: All that a task may have.
    accepted: Mapping[str, Field]

    def coerce(self, value: object) -> list[object]:
        tasks = decoded(value)
        if isinstance(tasks, dict) and tasks:
            tasks = [tasks]
        if not isinstance(tasks, list):
            hint = 'For example: [{"command": "make"}].'
            raise InvalidArgumentError("tasks must be a list of objects", hint)
        return [self._coerce_task(decoded(task)) for task in tasks]

    def _coerce_task(self, task: object) -> object:
        if isinstance(task, dict):
            return coerce_all(self.accepted, task)
        return coerce(PROGRAM["argv"], task)


class Arguments(TypedDict, total=False):
    """Those that handlers look at. The others are passed on by `Call.pick`."""

    target: str
    workspace: str
    idempotency_key: str
    cursor: str
    limit: float
    state: str
    name: str
    all_workspaces: bool
    filter: str
    ids: list[str]
    mode: str
    tasks: list[Task]
    task: str
    pid: float
    language: str
    code: str
    env: Mapping[str, str]
    wait_s: float


class Call(NamedTuple):
    """One call of a tool. `arguments` are known to be valid, and none of them is null."""

    client: Client
    arguments: Arguments
    #: The `time.monotonic()` by which waiting must end.
    deadline: float

    def pick(self, names: Iterable[str]) -> dict[str, object]:
        given: Mapping[str, object] = self.arguments
        return {name: given[name] for name in names if name in given}

    def ref(self, name: str) -> Ref:
        """The work that the argument `name` refers to."""
        return Ref(str(self.arguments.get(name)), self.arguments.get("target"))

    def seconds(self, name: str, default: float) -> float:
        """How long the argument `name` asks to wait, cut to what is left of the call."""
        return min(cast(float, self.arguments.get(name, default)), self.time_left_s)

    @property
    def time_left_s(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    @property
    def warnings(self) -> list[str]:
        """About arguments that were taken at their word, and may not have been meant."""
        specs = (self.arguments, *self.arguments.get("tasks", ()))
        if any(isinstance(spec, dict) and spec.get("max_output_bytes") == 0 for spec in specs):
            return ["max_output_bytes is 0, which discards all output. Leave it out to keep some."]
        return []


Handler: TypeAlias = Callable[[Call], Op[dict[str, object]]]


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: str
    description: str
    fields: Mapping[str, Field | TaskList]
    required: tuple[str, ...] = ()
    #: The fields that the schema shows beside the required ones, or None for all of them. A call
    #: may give the others too, and the description that is sent ends with their names.
    listed: Collection[str] | None = None
    #: Unlisted fields whose names are left out there, since `description` covers them as a group.
    implied: Collection[str] = ()
    #: The JSON Schema of a result.
    output: dict[str, object] | None
    annotations: Annotations
    handler: Handler
    prefix: str = ""

    @property
    def served_name(self) -> str:
        return self.prefix + self.name

    @property
    def read_only(self) -> bool:
        return self.annotations.read_only

    def check(self, arguments: Mapping[str, object]) -> Arguments:
        """The arguments as their sender meant them. Handlers and the guard see no others."""
        plain = {name: field for name, field in self.fields.items() if isinstance(field, Field)}
        given = coerce_all(plain, arguments, self.required)
        given.pop(_HOSTS_OWN, None)

        for name, value in given.items():
            field = self.fields.get(name)
            if field is None:
                raise unknown_argument(name, self.fields)
            if isinstance(field, TaskList):
                given[name] = field.coerce(value)
            else:
                field.check(value)

        for name in self.required:
            if name not in given:
                raise InvalidArgumentError(f"{name} is required", self.fields[name].help)
        return cast(Arguments, given)

    def run(
        self, client: Client, arguments: Mapping[str, object], spent_s: float = 0
    ) -> Op[dict[str, object]]:
        given = self.check(arguments)
        deadline = time.monotonic() + MAX_WAIT_S - spent_s
        return self.handler(Call(client.within(given.get("workspace")), given, deadline))
