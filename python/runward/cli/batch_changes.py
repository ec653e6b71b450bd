"""`--add-to` and `--resume`: giving an input to a batch that exists."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

import click

from runward import _batches, _fields, _requests
from runward._environment import resolve_batch
from runward._errors import ConflictError, Error
from runward._ops import Op, run_blocking
from runward._results import BatchStatus, State, Status
from runward._service import Ref, Service, expect
from runward.cli import common, wording
from runward.cli.batch_foreground import Round
from runward.cli.feeding import Feeder
from runward.cli.plans.tasks import Plan
from runward.cli.task_output import all_tasks

if TYPE_CHECKING:
    from runward import _wire as wire


def find(service: Service, reference: str, target: str | None) -> BatchStatus:
    return expect(BatchStatus, run_blocking(service.status(Ref(reference, target))))


def _require_its_own(service: Service, batch: BatchStatus, fields: Mapping[str, object]) -> None:
    """A command line may be repeated whole, but what the batch has settled cannot be changed."""
    asked = _fields.check_all(_fields.BATCH, fields)
    own: dict[str, Any] = {}
    if asked and batch.target == "local":
        options = service.registry.local.options_of(service.scope, batch.id)
        own = {**options, **options["defaults"]}
        resolved, _ = resolve_batch({**options["defaults"], **asked}, [], service.home)
        asked = {name: cast("dict[str, object]", resolved)[name] for name in asked}

    if changed := [name for name in asked if asked[name] != own.get(name)]:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in changed)
        raise click.UsageError(f"{batch.id} keeps its own {flags}: leave that out, or start anew.")


def add_to(
    service: Service,
    batch: BatchStatus,
    make_plan: Callable[[Feeder], Plan],
    fields: dict[str, Any],
    *,
    stream: bool,
    close: bool,
    as_json: bool,
) -> None:
    """The run fields go to each new task, as does this directory."""

    def announce(added: _batches.Added) -> None:
        for ref in added.refs():
            print(json.dumps({"run_id": ref.id}) if as_json else common.visible(ref.id))
        sys.stdout.flush()

    _, _, key = _requests.take_placement(fields)
    if key and stream:
        raise click.UsageError("A stream is added in many pieces, so it takes no key.")
    options = {name: fields.pop(name) for name in _fields.BATCH_OPTIONS if name in fields}
    _require_its_own(service, batch, options)
    shared = _fields.check_all(_fields.BATCH_DEFAULTS, fields)
    if batch.target == "local":
        # The values are often names of files, which were listed from here.
        shared["cwd"] = _requests.resolve_directory(shared.get("cwd"))
        if shared["cwd"] == batch.cwd:
            del shared["cwd"]

    feeder = Feeder(service, announce)
    specs = (_over(shared, spec) for spec in make_plan(feeder).specs(batch.total + 1))
    if stream:
        feeder.feed(batch, specs, close=close)
    else:
        tasks = _requests.within_task_limit(specs)
        adding = _batches.add_checked(service, Ref.of(batch), tasks, key=key, close=close)
        announce(run_blocking(adding))


def _over(shared: wire.Spec, own: wire.Spec) -> wire.Spec:
    spec: wire.Spec = {**shared, **own}
    if "env" in shared and "env" in own:
        spec["env"] = shared["env"] + own["env"]
    if "cwd" in shared and "cwd" in own:
        spec["cwd"] = os.path.join(shared["cwd"], os.path.expanduser(own["cwd"]))
    return spec


def _command_of(spec: wire.Spec) -> object:
    return spec.get("command") or tuple(spec["argv"])


def resume(service: Service, batch: BatchStatus, plan: Plan, fields: dict[str, Any]) -> Round:
    """A command that stands several times is matched as often, those that succeeded first."""
    if batch.state is not State.FINISHED:
        hint = "Stop it first, or give it more tasks with --add-to."
        raise ConflictError(f"{batch.id} is not finished, so it cannot be resumed", hint)

    given = {name: fields[name] for name in _fields.RETRY if name in fields}
    apart = {*given, *_fields.PLACEMENT}
    _require_its_own(service, batch, {name: fields[name] for name in fields.keys() - apart})
    if batch.target == "local" and "cwd" not in fields and batch.cwd != os.getcwd():
        common.note(f"the tasks run in the batch's own directory, {batch.cwd}")

    earlier: defaultdict[object, deque[tuple[int, str] | None]] = defaultdict(deque)
    names = set()
    for task in all_tasks(service, batch):
        same = earlier[task.command or tuple(task.argv or ())]
        names.add(_name_of(task))
        if task.success:
            same.appendleft(None)
        else:
            same.append((task.index or 0, _name_of(task)))

    again, new = dict[int, str](), []
    for spec in _requests.within_task_limit(plan.specs()):
        if not (same := earlier.get(_command_of(spec), deque())):
            new.append(_unless_taken(spec, names, batch))
        elif unsuccessful := same.popleft():
            again.update([unsuccessful])

    left_out = batch.total - batch.succeeded - len(again)
    _tell(len(again), len(new), left_out)

    def begin(lifetime: str, spool: bool) -> Op[BatchStatus]:
        if not again and not new:
            return batch
        order = {**given, "lifetime": lifetime, "tasks": list(again.values()), "open": True}
        yield from service.retry(Ref.of(batch), order, spool=spool)
        with _stopping_on_failure(service, batch):
            key, close = given.get("idempotency_key"), not given.get("open")
            added = yield from _batches.add_checked(
                service, Ref.of(batch), new, key=key, close=close
            )
        return added.status

    return Round(begin, batch, again, left_out)


def _name_of(task: Status) -> str:
    return task.id.partition("/")[2]


def _unless_taken(spec: wire.Spec, names: set[str], batch: BatchStatus) -> wire.Spec:
    if spec.get("name") in names:
        message = f"{batch.id} has a task named {spec['name']!r}, with another command"
        raise ConflictError(message, "Rename the changed task, or start a new batch.")
    return spec


def _tell(again: int, new: int, left_out: int) -> None:
    common.note(f"resuming: {wording.counted(again, 'task')} to run again, and {new:,} new")
    if left_out:
        tasks = wording.counted(left_out, "unsuccessful task")
        common.note(f"the input no longer has {tasks}, which the batch goes on counting")


@contextlib.contextmanager
def _stopping_on_failure(service: Service, batch: BatchStatus) -> Iterator[None]:
    """Or it would stay open for ever."""
    try:
        yield
    except Error:
        with contextlib.suppress(Error):
            run_blocking(service.stop(Ref.of(batch), {}))
        raise
