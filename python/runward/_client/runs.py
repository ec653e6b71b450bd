"""Starting a run, seeing one to its end, and restarting one."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, cast

from runward._base.errors import ConflictError, Error
from runward._base.frozen import replaced
from runward._base.ops import Op
from runward._client.exact import with_output
from runward._client.hints import about_missing_program, may_lack_program
from runward._client.output import peek
from runward._client.routing import Client, Given, Ref, expect
from runward._client.stopping import end, stop_work
from runward._client.waiting import status_of, wait_for
from runward._model import operations, requests
from runward._model.fields import DEFAULT_RESTART_GRACE_S, RESTART
from runward._model.results import Completed, RunFailedError, Status, from_wire, id_of
from runward._native import Cursor

if TYPE_CHECKING:
    from runward._model import shapes, wire


_STREAMS: tuple[Literal["stdout", "stderr"], ...] = ("stdout", "stderr")
_TAIL_BYTES = 2000
_TAIL_LINES = 20


def start_run(
    client: Client,
    fields: Given,
    *,
    run_id: str | None = None,
    foreground: Sequence[int] = (),
    spool: bool = False,
) -> Op[Status]:
    run_id = run_id or requests.new_id("r")
    status, target = yield from _start(client, fields, run_id, foreground, spool=spool)
    return from_wire(Status, status, target=target, reused=id_of(status) != run_id or None)


def launch(client: Client, fields: Given, run_id: str | None = None) -> Op[Ref]:
    """`start_run` for a caller that has no use for the first status, which costs a read."""
    status, target = yield from _start(client, fields, run_id, id_only=True)
    return Ref(id_of(status), target)


def _start(
    client: Client,
    fields: Given,
    run_id: str | None,
    foreground: Sequence[int] = (),
    *,
    spool: bool = False,
    id_only: bool = False,
) -> Op[tuple[wire.Status, str]]:
    # Only this machine takes input as bytes. For any other target, the check makes it text.
    data = fields.get("input") if fields.get("target") in (None, "local") else None
    if isinstance(data, bytes):
        fields = {**fields, "input": None}
    spec, (workspace, target_name, key) = requests.check_run(fields)
    client, target = client.within(workspace), client.target(target_name)
    request: wire.Start = {
        "id": run_id or requests.new_id("r"),
        "key": key,
        "spec": spec,
        "foreground": list(foreground),
        "spool": spool,
        "id_only": id_only,
    }
    if isinstance(data, bytes):
        request["input_bytes"] = data
    reply = yield from client.dispatch(target, operations.START, request)
    return reply["status"], target.name


def run_to_end(client: Client, fields: Given, *, check: bool) -> Op[Completed]:
    """Starts a run and sees it to its end. If the caller is interrupted, it is stopped."""
    ref = asked = Ref(requests.new_id("r"), fields.get("target") or "local")
    try:
        lifetime = fields.get("lifetime") or client.target(ref.target).foreground_lifetime
        ref = yield from launch(client, {**fields, "lifetime": lifetime}, ref.id)
        status = expect(Status, (yield from wait_for(client, ref, {"wait_s": None})))
    except (Exception, GeneratorExit):
        raise
    except BaseException:
        with contextlib.suppress(Error):
            yield from stop_work(client, ref, {})
        raise
    done = yield from with_output(client, status)
    changes: dict[str, object] = {"reused": ref.id != asked.id or None}
    if may_lack_program(status):
        said = b"".join(done.output(stream, partial=True)[-4096:] for stream in _STREAMS)
        hints = about_missing_program(status, said.decode(errors="replace"))
        changes["warnings"] = [*hints, *status.warnings]
    done = replaced(done, changes)
    if check and not done.success:
        raise (yield from _failure_of(client, done, is_merged=bool(fields.get("merge_output"))))
    return done


def _failure_of(client: Client, done: Completed, *, is_merged: bool) -> Op[RunFailedError]:
    stream = "stdout" if is_merged or done.stdin == "pty" else "stderr"
    hint = "Its status is in `.status`."
    # Output that cannot be read must not hide the failure itself.
    with contextlib.suppress(Error):
        if tail := (yield from _tail(client, done, stream)):
            hint += f" Its {stream} ends:\n{tail}"

    failure = RunFailedError(f"{done.run_id} {done.describe_ending()}", hint)
    failure.status = done
    return failure


def _tail(client: Client, status: Status, stream: str) -> Op[str]:
    """Readable text, so that the program's escape codes do not reach a terminal or a log."""
    positions = {"stdout": status.stdout_bytes, "stderr": status.stderr_bytes}
    if not positions[stream]:
        return ""
    positions[stream] = start = max(positions[stream] - _TAIL_BYTES, 0)
    cursor = Cursor(status.id, status.attempt, (positions["stdout"], positions["stderr"]))
    output = yield from peek(
        client, Ref.of(status), {"cursor": str(cursor), "max_bytes": 4 * _TAIL_BYTES}
    )

    lines = getattr(output, stream).rstrip().split("\n")
    if start or len(lines) > _TAIL_LINES:
        return "..." + "\n".join(lines[-_TAIL_LINES:])
    return "\n".join(lines)


def restart_run(
    client: Client,
    ref: Ref,
    given: shapes.Restart,
    changes: wire.Spec | None = None,
    *,
    spool: bool = False,
) -> Op[Status]:
    """Begins the next attempt of an unfinished run, or starts a finished one's request anew.

    `changes` are checked fields for the new run. With `spool`, that run's output is also
    kept whole, for one reading. A stack's service is restarted from its file.
    """
    grace_s = RESTART.check(given).get("grace_s", DEFAULT_RESTART_GRACE_S)
    found = yield from _restart_in_stack(client, ref, grace_s, changes)
    if isinstance(found, Status):
        return found

    ref = found
    request: wire.Restart = {"id": ref.id, "grace_s": grace_s}
    reply, target = yield from client.ask(ref, operations.RESTART, request)
    if "spec" not in reply:
        return from_wire(Status, reply["status"], target=target)

    # It is a start like any other, so that the policy judges it as one.
    start: wire.Start = {"id": requests.new_id("r"), "spec": {**reply["spec"], **(changes or {})}}
    home = client.within(reply["status"]["workspace"])
    place = client.target(target)
    if reply["status"].get("leftovers_run_id"):
        # A server that has put itself in the background would be in the way of its successor.
        # It is stopped only once the start is known to be allowed.
        earlier = id_of(reply["status"])
        rehearsal: wire.Start = {**start, "spec": {**start["spec"]}, "rehearse": True}
        rehearsed = yield from home.dispatch(place, operations.START, rehearsal)
        _require_name_free(cast("wire.RehearsalReply", rehearsed))
        yield from home.admit_together(place, [start["id"]], [earlier])
        yield from end(home, Ref(earlier, target))

    start["spool"] = spool
    started = yield from home.dispatch(place, operations.START, start)
    return from_wire(Status, started["status"], target=target)


def _restart_in_stack(
    client: Client, ref: Ref, grace_s: float, changes: wire.Spec | None
) -> Op[Status | Ref]:
    """Returns a service's new run, or else the run that is to be restarted as it is."""
    from runward._client.stacks.manifest import member_of

    if ref.target not in (None, "local"):
        return ref
    run = expect(Status, (yield from status_of(client, ref)))
    if run.name is None or (member := member_of(client, run)) is None:
        return Ref.of(run)
    if (changes or {}) not in ({}, {"lifetime": "detached"}):
        hint = f"`runward restart {run.name}` starts it from its file."
        raise ConflictError(f"{run.id} is a service of a stack", hint)

    from runward._client.stacks.restart import restart_service

    return (yield from restart_service(client, run.name, member, grace_s))


def _require_name_free(rehearsed: wire.RehearsalReply) -> None:
    holder = rehearsed["status"]
    if holder and holder["state"] != "finished" and not rehearsed["is_same_request"]:
        raise ConflictError(
            f"its name belongs to {id_of(holder)}, which is unfinished and runs another request",
            "Stop that first.",
        )
