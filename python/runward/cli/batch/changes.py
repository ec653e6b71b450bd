"""`--add-to` and `--resume`: giving an input to a batch that exists."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

import click

from runward._base.errors import ConflictError, Error
from runward._base.ops import Op, run_blocking
from runward._client import batches
from runward._client.batches import retry_batch
from runward._client.routing import Client, Ref, expect
from runward._client.stopping import stop_work
from runward._client.waiting import status_of
from runward._model import operations, requests
from runward._model.fields import BATCH, BATCH_DEFAULTS, BATCH_OPTIONS, PLACEMENT, RETRY, check_all
from runward._model.results import BatchStatus, State
from runward.cli import common
from runward.cli.batch.feeding import Feeder
from runward.cli.batch.plans.tasks import Plan
from runward.cli.batch.rounds import Round
from runward.cli.render import wording

if TYPE_CHECKING:
    from runward._model import wire


def find(client: Client, reference: str, target: str | None) -> BatchStatus:
    return expect(BatchStatus, run_blocking(status_of(client, Ref(reference, target))))


def _compare(client: Client, batch: BatchStatus, request: wire.Compare) -> wire.CompareReply:
    """A command line may be repeated whole, but what the batch has settled cannot be changed."""
    reply, _ = run_blocking(client.ask(Ref.of(batch), operations.COMPARE, request))
    if changed := reply["other_options"]:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in changed)
        raise click.UsageError(f"{batch.id} keeps its own {flags}: leave that out, or start anew.")
    return reply


def add_to(
    client: Client,
    batch: BatchStatus,
    make_plan: Callable[[Feeder], Plan],
    fields: dict[str, Any],
    *,
    stream: bool,
    close: bool,
    as_json: bool,
) -> None:
    """The run fields go to each new task, as does this directory."""

    def announce(added: batches.Added) -> None:
        for ref in added.refs():
            print(json.dumps({"run_id": ref.id}) if as_json else common.visible(ref.id))
        sys.stdout.flush()

    _, _, key = requests.take_placement(fields)
    if key and stream:
        raise click.UsageError("A stream is added in many pieces, so it takes no key.")
    options = {name: fields.pop(name) for name in BATCH_OPTIONS if name in fields}
    if options:
        checked = check_all(BATCH, options)
        _compare(client, batch, {"id": batch.id, "repeated": checked})
    shared = check_all(BATCH_DEFAULTS, fields)
    if batch.target == "local":
        # The values are often names of files, which were listed from here.
        shared["cwd"] = requests.resolve_directory(shared.get("cwd"))
        if shared["cwd"] == batch.cwd:
            del shared["cwd"]

    feeder = Feeder(client, announce)
    specs = (_over(shared, spec) for spec in make_plan(feeder).specs(batch.total + 1))
    if stream:
        feeder.feed(batch, specs, close=close)
    else:
        tasks = requests.within_task_limit(specs)
        adding = batches.add_checked(client, Ref.of(batch), tasks, key=key, close=close)
        announce(run_blocking(adding))


def _over(shared: wire.Spec, own: wire.Spec) -> wire.Spec:
    """Notes what the flags gave, so that a `--resume` finds the task by its line alone."""
    spec: wire.Spec = {**shared, **own}
    from_flags = [name for name in shared if name not in own]
    if "env" in shared and "env" in own:
        names = {entry.partition("=")[0] for entry in own["env"]}
        beneath = [entry for entry in shared["env"] if entry.partition("=")[0] not in names]
        spec["env"] = beneath + own["env"]
        from_flags += [f"env.{entry.partition('=')[0]}" for entry in beneath]
    if "files" in shared and "files" in own:
        spec["files"] = shared["files"] | own["files"]
        from_flags += [f"files.{name}" for name in shared["files"] if name not in own["files"]]
    if "cwd" in shared and "cwd" in own:
        spec["cwd"] = os.path.join(shared["cwd"], os.path.expanduser(own["cwd"]))
    if from_flags:
        spec["from_flags"] = from_flags
    return spec


def resume(client: Client, batch: BatchStatus, plan: Plan, fields: dict[str, Any]) -> Round:
    if batch.state is not State.FINISHED:
        hint = "Stop it first, or give it more tasks with --add-to."
        raise ConflictError(f"{batch.id} is not finished, so it cannot be resumed", hint)

    given = {name: fields[name] for name in RETRY if name in fields}
    apart = {*given, *PLACEMENT}
    options = check_all(BATCH, {name: fields[name] for name in fields.keys() - apart})
    if batch.target == "local" and "cwd" not in fields and batch.cwd != os.getcwd():
        common.note(f"the tasks run in the batch's own directory, {batch.cwd}")

    specs = requests.within_task_limit(plan.specs())
    request: wire.Compare = {"id": batch.id, "repeated": options, "tasks": specs}
    if "timeout_s" in given:
        request["timeout_s"] = given["timeout_s"]
    found = _compare(client, batch, request)
    if not found["replaces_timeouts"]:
        given.pop("timeout_s", None)
    elif any("timeout_s" in spec for spec in specs):
        common.note("this --timeout replaces the timeout_s that tasks have of their own")

    again = {task["index"]: task["name"] for task in found["again"]}
    new = _with_erased(batch, [specs[at] for at in found["new"]], found["erased"], options)
    left_out = batch.total - batch.succeeded - len(again)
    _tell(len(again), len(new), left_out)

    def begin(lifetime: str, spool: bool) -> Op[BatchStatus]:
        ref, stays_open = Ref.of(batch), bool(given.get("open"))
        # One that ended so may have been open, and a round is what closes it.
        if not (again or new or stays_open or batch.outcome in ("stopped", "lost")):
            return batch

        order = RETRY.pick({**given, "lifetime": lifetime, "tasks": list(again.values())})
        order["open"] = stays_open or bool(new)
        # Paused, or an old task could reach a maximum before the new ones are in.
        status = yield from retry_batch(client, ref, order, spool=spool, paused=bool(new))
        if not new:
            return status

        with _stopping_on_failure(client, batch):
            key = given.get("idempotency_key")
            added = yield from batches.add_checked(client, ref, new, key=key, close=not stays_open)
            # It has finished already if all were skipped for a failed dependency.
            with contextlib.suppress(ConflictError):
                wanted = given.get("concurrency", batch.concurrency)
                return (yield from batches.tune(client, ref, {"concurrency": wanted}))
        return added.status

    return Round(begin, batch, again, left_out)


def _with_erased(
    batch: BatchStatus, new: list[wire.Spec], erased: list[str], options: Mapping[str, Any]
) -> list[wire.Spec]:
    """Gives new tasks the defaults that the batch has erased, as the flags have repeated them."""
    fields = sorted({name.partition(".")[0] for name in erased})
    shared = cast("wire.Spec", {name: options[name] for name in fields if name in options})
    specs = [_over(shared, spec) for spec in new] if shared else new

    # The add would be refused too, but only once the batch has been reopened for it.
    for spec in specs if erased else ():
        own = {*spec, *(f"env.{entry.partition('=')[0]}" for entry in spec.get("env", ()))}
        own |= {f"files.{name}" for name in spec.get("files", ())}
        if lacking := [name.partition(".")[0] for name in erased if name not in own]:
            message = f"the {lacking[0]} of {batch.id} was erased when all its tasks had succeeded"
            raise ConflictError(message, f"Give --{lacking[0]} again, as at its start.")
    return specs


def _tell(again: int, new: int, left_out: int) -> None:
    common.note(f"resuming: {wording.counted(again, 'task')} to run again, and {new:,} new")
    if left_out:
        tasks = wording.counted(left_out, "unsuccessful task")
        common.note(f"the input no longer has {tasks}, which the batch goes on counting")


@contextlib.contextmanager
def _stopping_on_failure(client: Client, batch: BatchStatus) -> Iterator[None]:
    """Or it would stay open and paused for ever."""
    try:
        yield
    except BaseException:
        try:
            run_blocking(stop_work(client, Ref.of(batch), {}))
        except Error:
            common.note(f"{batch.id} may be left paused: stop it, and resume it again")
        raise
