"""`run_stop`, of one run or of several runs and batches at once."""

from __future__ import annotations

from runward import _fields
from runward._errors import Error, InvalidArgumentError, LimitExceededError
from runward._ops import Op
from runward._results import State
from runward._service import Ref
from runward.guard.files import digest
from runward.mcp import replies, runs
from runward.mcp.budget import PAGING_BYTES, RESULT_BYTES, clip, take
from runward.mcp.tool import Call

_MOST_IDS = 256
_ERROR_BYTES = 300


def stop(call: Call) -> Op[dict[str, object]]:
    if "ids" not in call.arguments:
        if "run_id" not in call.arguments:
            raise InvalidArgumentError("run_id is required", "Or give ids, to stop several.")
        return runs.stop_and_report(call, "run_id")

    named = [*call.arguments["ids"], *map(str, call.pick(["run_id"]).values())]
    if len(named) > _MOST_IDS:
        raise LimitExceededError(f"at most {_MOST_IDS} ids can be stopped at once", "Give fewer.")
    return _stop_several(call, list(dict.fromkeys(named)))


def _stop_several(call: Call, ids: list[str]) -> Op[dict[str, object]]:
    """All are told before any is waited for, and one bad id spares none of the others."""
    key = call.arguments.get("idempotency_key")
    refs, refusals = [], {}
    for work_id in ids:
        order = call.pick(_fields.STOP) | {"grace_s": 0}
        order["idempotency_key"] = key and digest(key, work_id)
        try:
            told = yield from call.service.stop(Ref(work_id, call.arguments.get("target")), order)
            refs.append(Ref.of(told.status))
        except Error as error:
            refusals[work_id] = error
    if not refs:
        raise refusals[ids[0]]

    grace_s = call.seconds("grace_s", _fields.DEFAULT_GRACE_S)
    statuses = yield from call.service.wait_many(refs, mode="all", wait_s=grace_s)
    statuses.sort(key=lambda status: status.state is State.FINISHED)
    finished = sum(status.state is State.FINISHED for status in statuses)

    # What needs attention comes first, in case not all fit.
    rows: list[dict[str, object]] = [
        {"id": clip(work_id, _ERROR_BYTES), "error": clip(f"{error.code}: {error}", _ERROR_BYTES)}
        for work_id, error in refusals.items()
    ]
    rows += (replies.brief_reply(status, "tree_clean") for status in statuses)
    shown = take(rows, RESULT_BYTES - 2 * PAGING_BYTES)
    reply = {"acknowledged": finished == len(ids), "finished": finished, "statuses": shown}
    return reply | ({"not_shown": len(rows) - len(shown)} if len(shown) < len(rows) else {})
