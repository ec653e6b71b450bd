"""What the MCP server fills into a request: the owner's defaults, and those that suit an agent."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from runward._base.errors import InvalidArgumentError, StorageError
from runward._base.ops import Op
from runward._client.project import find_project
from runward._client.routing import Client, Given, Wrapper
from runward._client.stacks.manifest import port_entries
from runward._model import operations
from runward._model.fields import BATCH_DEFAULTS, RUN
from runward._model.operations import Operation, Reply, Request
from runward._targets.base import Target
from runward._targets.local.environment import starting_directory
from runward.mcp import unattended
from runward.mcp.settings import McpSettings

if TYPE_CHECKING:
    from runward._model import wire

_AGENT_DEFAULTS = {"leftovers": "keep", "linger_s": 1, "merge_output": True}


class Defaults(Wrapper):
    """Adds `[mcp.defaults]`, and variables that keep a program from waiting for a person."""

    def __init__(self, settings: McpSettings, *, is_agent: bool = False) -> None:
        self.settings = settings
        self.is_agent = is_agent
        #: They go among the inherited ones, so that a call's `env_file` and session override them.
        self._variables: list[str] = settings.defaults.get("env", [])

    def dispatch(
        self,
        client: Client,
        target: Target,
        operation: Operation[Request, Reply],
        request: Request,
        proceed: Callable[[Request], Op[Reply]],
    ) -> Op[Reply]:
        self._add_to(operation, request)
        if self.is_agent and target.name == "local" and "env_defaults" in request:
            launch = cast("wire.Start", request)
            launch["env_defaults"] = [*_ports_for(client, launch), *launch["env_defaults"]]
        return proceed(request)

    def _add_to(self, operation: Operation[Request, Reply], request: Request) -> None:
        if operations.START.matches(request, operation):
            self._fill(request["spec"], RUN)
            has_terminal = request["spec"].get("stdin") == "pty"
            usual = unattended.ON_A_TERMINAL if has_terminal else unattended.WITHOUT_A_TERMINAL
            request["env_defaults"] = _overridden(usual, self._variables)
        elif operations.START_BATCH.matches(request, operation):
            self._fill(request["options"]["defaults"], BATCH_DEFAULTS, request["tasks"])
            request["env_defaults"] = _overridden(unattended.FOR_TASKS, self._variables)
        elif operations.RETRY.matches(request, operation):
            request["env_defaults"] = _overridden(unattended.FOR_TASKS, self._variables)

    def _fill(
        self, spec: wire.Spec, names: Collection[str], tasks: Sequence[wire.Spec] = ()
    ) -> None:
        for name, value in self.settings.defaults.items():
            if name in names and name != "env":
                cast("dict[str, object]", spec).setdefault(name, value)
        if timeout_s := self.settings.default_timeout_s:
            spec.setdefault("timeout_s", timeout_s)
            # Kept leftovers become a run, for which no caller can give a deadline.
            if any(each.get("leftovers") == "keep" for each in (spec, *tasks)):
                spec["leftovers_timeout_s"] = timeout_s


def _ports_for(client: Client, request: Mapping[str, Any]) -> list[str]:
    """The `NAME_PORT`s of the stack of the project in which the work starts."""
    spec = request.get("spec") or request.get("options", {}).get("defaults", {})
    try:
        directory = starting_directory(client.within_bounds(spec), client.home, client.scope)
        return port_entries(client.within(find_project(directory).workspace))
    except (InvalidArgumentError, StorageError):
        # The start says what is wrong with its directory, and `stack_up` with the manifest.
        return []


def _overridden(entries: list[str], by: list[str]) -> list[str]:
    if not by:
        return entries
    return list({entry.partition("=")[0]: entry for entry in (*entries, *by)}.values())


def with_agent_defaults(client: Client, fields: Given, tasks: Sequence[object] = ()) -> Given:
    """The fields of a run or batch that a tool starts, with the defaults of `--agent` if it is on.

    The wrapper does not add these, because a stack's service and a restarted run must be the same
    whichever surface starts them.
    """
    configured = client.wrapper(Defaults)
    if not configured.is_agent:
        return fields

    own = configured.settings.defaults
    defaults = {name: value for name, value in _AGENT_DEFAULTS.items() if name not in own}
    # A restart, a retry and the removal of a scratch directory each need an empty tree.
    restarts = fields.get("restart", own.get("restart", "never")) != "never"
    restarts = restarts or bool(fields.get("watch"))
    specs = [{**own, **fields}, *(task for task in tasks if isinstance(task, Mapping))]
    has_scratch = any(spec.get("scratch") or spec.get("files") for spec in specs)
    needs_empty_tree = restarts or has_scratch or fields.get("retries")
    if needs_empty_tree or not client.target(fields.get("target")).keeps_leftovers:
        defaults.pop("leftovers", None)
    # Leftovers that will be ended need the usual, longer time to finish their work.
    if {**defaults, **own, **fields}.get("leftovers") != "keep":
        defaults.pop("linger_s", None)
    return {**defaults, **fields}
