"""The `services` set: restarts and stacks."""

from __future__ import annotations

from runward import _fields, _requests, _restart
from runward._fields import table
from runward._ops import Op
from runward._service import Ref
from runward.mcp import arguments, replies, runs
from runward.mcp.tool import RUNS_CODE, Call, Tool

_RESTART_WAIT_S = 1.0


def _restart_run(call: Call) -> Op[dict[str, object]]:
    _requests.check_poll(call.pick(_fields.POLL))
    before = yield from runs.find_run(call, "run_id")
    # What is shown, and what `until_output` looks at, is the new attempt's alone.
    seen = yield from call.service.read(Ref.of(before), {"max_bytes": 1})
    grace_s = call.seconds("grace_s", _fields.DEFAULT_RESTART_GRACE_S)
    status = yield from _restart.restart(call.service, Ref.of(before), {"grace_s": grace_s})

    ref = Ref.of(status)
    polling = call.pick(_fields.POLL) | {"wait_s": call.seconds("wait_s", _RESTART_WAIT_S)}
    if status.id == before.id:
        polling["cursor"] = seen.cursor
    output = yield from call.service.poll(ref, polling)
    return (yield from replies.output_reply(call, output, polling))


TOOLS = [
    Tool(
        name="run_restart",
        description=(
            "End a run's tree and start its program again under the same id. An ended run starts"
            " anew with a new id."
        ),
        fields=table(arguments.run_reference("run_id"))
        | arguments.waits(_RESTART_WAIT_S)
        | arguments.PLACE,
        required=("run_id",),
        output=replies.polled_schema(),
        annotations=RUNS_CODE,
        handler=_restart_run,
    ),
]
