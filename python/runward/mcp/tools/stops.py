"""`run_stop`, of one run or of several runs and batches at once."""

from __future__ import annotations

from runward._base.errors import Error, InvalidArgumentError, LimitExceededError
from runward._base.ops import Op, deadline_after, earliest
from runward._client.namesakes import with_earlier_stopped
from runward._client.routing import Ref
from runward._client.stopping import stop_many
from runward._guard.files import digest
from runward._model import fields
from runward.mcp.budget import PAGING_BYTES, RESULT_BYTES, clip, take
from runward.mcp.tools import replies, runs
from runward.mcp.tools.tool import Call

_MAX_IDS = 256
_ERROR_BYTES = 300


def stop(call: Call) -> Op[dict[str, object]]:
    if "ids" not in call.arguments:
        if "run_id" not in call.arguments:
            raise InvalidArgumentError("run_id is required", "Or give ids, to stop several.")
        return runs.stop_and_report(call, "run_id")

    named = [*call.arguments["ids"], *map(str, call.pick(["run_id"]).values())]
    if len(named) > _MAX_IDS:
        raise LimitExceededError(f"at most {_MAX_IDS} ids can be stopped at once", "Give fewer.")
    return _stop_several(call, list(dict.fromkeys(named)))


def _stop_several(call: Call, ids: list[str]) -> Op[dict[str, object]]:
    key = call.arguments.get("idempotency_key")
    order = fields.STOP.pick(call.arguments)
    grace_s = call.seconds("grace_s", fields.DEFAULT_GRACE_S)
    results = yield from stop_many(
        call.client,
        [Ref(work_id, call.arguments.get("target")) for work_id in ids],
        order,
        grace_s=grace_s,
        until=call.deadline,
        key_of=lambda ref: key and digest(key, ref.id),
    )
    until = earliest(deadline_after(grace_s), call.deadline)
    for place, (work_id, result) in enumerate(zip(ids, results, strict=True)):
        if not isinstance(result, Error):
            results[place] = yield from with_earlier_stopped(
                call.client, work_id, result, order, until
            )

    refusals = {
        work_id: result
        for work_id, result in zip(ids, results, strict=True)
        if isinstance(result, Error)
    }
    stops = [result for result in results if not isinstance(result, Error)]
    if not stops:
        raise refusals[ids[0]]

    stops.sort(key=lambda stop: stop.acknowledged)
    finished = sum(stop.acknowledged for stop in stops)

    # What needs attention comes first, in case not all fit.
    rows: list[dict[str, object]] = [
        {"id": clip(work_id, _ERROR_BYTES), "error": clip(f"{error.code}: {error}", _ERROR_BYTES)}
        for work_id, error in refusals.items()
    ]
    rows += (replies.brief_reply(stop.status, "tree_clean") for stop in stops)
    shown = take(rows, RESULT_BYTES - 2 * PAGING_BYTES)
    reply = {"acknowledged": finished == len(ids), "finished": finished, "statuses": shown}
    return reply | ({"not_shown": len(rows) - len(shown)} if len(shown) < len(rows) else {})
