"""`--add-to` and `--resume`: giving an input to a batch that exists."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

import click

from runward import _batches, _fields, _requests
from runward._environment import resolve_batch
from runward._errors import ConflictError, Error
from runward._ops import Op, run_blocking
from runward._results import BatchStatus, State
from runward._service import Ref, Service, expect
from runward.cli import common, matching, wording
from runward.cli.batch_foreground import Round
from runward.cli.feeding import Feeder
from runward.cli.plans.tasks import Plan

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


def resume(service: Service, batch: BatchStatus, plan: Plan, fields: dict[str, Any]) -> Round:
    if batch.state is not State.FINISHED:
        hint = "Stop it first, or give it more tasks with --add-to."
        raise ConflictError(f"{batch.id} is not finished, so it cannot be resumed", hint)

    given = {name: fields[name] for name in _fields.RETRY if name in fields}
    apart = {*given, *_fields.PLACEMENT}
    _require_its_own(service, batch, {name: fields[name] for name in fields.keys() - apart})
    if batch.target == "local" and "cwd" not in fields and batch.cwd != os.getcwd():
        common.note(f"the tasks run in the batch's own directory, {batch.cwd}")

    specs = _requests.within_task_limit(plan.specs())
    if "timeout_s" in given and any("timeout_s" in spec for spec in specs):
        # At the start it was a default, and a repeat of that command line must mean the same.
        if given["timeout_s"] == matching.defaults_of(service, batch).get("timeout_s"):
            del given["timeout_s"]
        else:
            common.note("this --timeout replaces the timeout_s that tasks have of their own")

    again, new = matching.match(service, batch, specs)
    left_out = batch.total - batch.succeeded - len(again)
    _tell(len(again), len(new), left_out)

    def begin(lifetime: str, spool: bool) -> Op[BatchStatus]:
        ref, stays_open = Ref.of(batch), bool(given.get("open"))
        # One that ended so may have been open, and a round is what closes it.
        if not (again or new or stays_open or batch.outcome in ("stopped", "lost")):
            return batch

        order = {**given, "lifetime": lifetime, "tasks": list(again.values())}
        order["open"] = stays_open or bool(new)
        # Paused, or an old task could reach a maximum before the new ones are in.
        status = yield from service.retry(ref, order, spool=spool, paused=bool(new))
        if not new:
            return status

        with _stopping_on_failure(service, batch):
            key = given.get("idempotency_key")
            added = yield from _batches.add_checked(
                service, ref, new, key=key, close=not stays_open
            )
            # It has finished already if all were skipped for a failed dependency.
            with contextlib.suppress(ConflictError):
                wanted = given.get("concurrency", batch.concurrency)
                return (yield from _batches.tune(service, ref, {"concurrency": wanted}))
        return added.status

    return Round(begin, batch, again, left_out)


def _tell(again: int, new: int, left_out: int) -> None:
    common.note(f"resuming: {wording.counted(again, 'task')} to run again, and {new:,} new")
    if left_out:
        tasks = wording.counted(left_out, "unsuccessful task")
        common.note(f"the input no longer has {tasks}, which the batch goes on counting")


@contextlib.contextmanager
def _stopping_on_failure(service: Service, batch: BatchStatus) -> Iterator[None]:
    """Or it would stay open and paused for ever."""
    try:
        yield
    except BaseException:
        try:
            run_blocking(service.stop(Ref.of(batch), {}))
        except Error:
            common.note(f"{batch.id} may be left paused: stop it, and resume it again")
        raise
