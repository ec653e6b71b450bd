"""The `core` set's tools for targets and runs."""

from __future__ import annotations

from runward._base.ops import Op
from runward._client.administration import describe_targets
from runward._model import fields
from runward._model.fields import Field, table
from runward._model.results import TargetInfo
from runward.mcp.budget import PAGING_BYTES, RESULT_BYTES, clip, size_of, take
from runward.mcp.tools import arguments, listing, replies, runs, stops, waits
from runward.mcp.tools.schemas import BOOLEAN, INTEGER, STRING, array_of, each, object_of
from runward.mcp.tools.tool import READS, RUNS_CODE, STOPS, Call, Tool

_START_WAIT_S = 1.0
_RUN_ID = table(arguments.run_reference("run_id"))

TARGET_ROWS = array_of(
    object_of(
        each(STRING, ("name", "kind", "error"))
        | {"reachable": BOOLEAN, "capabilities": {"type": "object"}},
        "name",
        "kind",
        "capabilities",
    )
)


def target_page(call: Call, key: str, more: dict[str, object]) -> Op[dict[str, object]]:
    """The allowed targets under `key`, as many as fit beside `more`."""

    def row(info: TargetInfo) -> dict[str, object]:
        return info.to_json() | ({"error": clip(info.error, 300)} if info.error else {})

    start = replies.position_in(call)
    targets = (yield from describe_targets(call.client))[start:]
    rows = take(map(row, targets), RESULT_BYTES - size_of(more) - PAGING_BYTES)
    cursor = {"cursor": str(start + len(rows))} if len(rows) < len(targets) else {}
    return {key: rows} | more | cursor


RUN_POLL = Tool(
    name="run_poll",
    description="Wait for a run, ended or not, and read its status and output.",
    fields=_RUN_ID | arguments.POLL,
    listed=("wait_s", "until_output", "until_port", "cursor", "view", "grep"),
    required=("run_id",),
    output=replies.polled_schema(),
    annotations=READS,
    handler=lambda call: runs.poll(call, call.ref("run_id"), 0),
)

TOOLS = [
    Tool(
        name="target_list",
        description="List where work may run and what each place can enforce.",
        fields=table(arguments.PAGE_CURSOR),
        listed=(),
        output=object_of({"targets": TARGET_ROWS, "cursor": STRING}, "targets"),
        annotations=READS,
        handler=lambda call: target_page(call, "targets", {}),
    ),
    Tool(
        name="run_start",
        description=(
            "Run a program with the user's rights: a build, test, server or REPL. Returns status"
            " and output at its end or the wait's; it goes on until run_stop."
        ),
        fields=arguments.start_fields(_START_WAIT_S),
        listed=arguments.LISTED_FOR_START,
        output=replies.polled_schema(),
        annotations=RUNS_CODE,
        handler=lambda call: runs.start(call, call.pick(fields.RUN), _START_WAIT_S),
    ),
    RUN_POLL,
    Tool(
        name="run_wait",
        description="Wait for several runs or batches. Ended ones count at once.",
        fields=table(
            Field("ids", "words", "Of runs, batches or approvals."),
            fields.MODE._replace(help="Default {default}."),
            arguments.wait_field(waits.DEFAULT_WAIT_S),
            arguments.PAGE_CURSOR,
        )
        | arguments.PLACE,
        listed=("mode", "wait_s"),
        required=("ids",),
        output=object_of(
            each(STRING, ("woke_on", "cursor"))
            | each(INTEGER, ("finished", "unfinished"))
            | {"statuses": array_of(object_of(replies.RUN_PROPERTIES | replies.BATCH_PROPERTIES))},
            "woke_on",
            "statuses",
        ),
        annotations=READS,
        handler=waits.wait,
    ),
    Tool(
        name="run_input",
        description=(
            "Type into a run started with stdin pipe or pty, or signal any run. Returns its"
            " response."
        ),
        fields=_RUN_ID | arguments.SEND,
        listed=("text", "keys", "eof", "signal", "until_output", "wait_s"),
        required=("run_id",),
        output=replies.polled_schema(),
        annotations=RUNS_CODE,
        handler=lambda call: runs.send(call, call.ref("run_id")),
    ),
    Tool(
        name="run_stop",
        description=(
            "End a run's whole process tree: TERM, then KILL. If not acknowledged, the stop goes"
            " on. An ended run is unchanged."
        ),
        fields=_RUN_ID | table(Field("ids", "words", "Or several, batches too.")) | arguments.STOP,
        listed=("run_id", "ids", "idempotency_key"),
        output=object_of(
            replies.RUN_PROPERTIES
            | replies.STOP_PROPERTIES
            | {"statuses": array_of(object_of(replies.RUN_PROPERTIES))},
            "acknowledged",
        ),
        annotations=STOPS,
        handler=stops.stop,
    ),
    Tool(
        name="run_list",
        description="Find runs and batches, ended ones too, newest first.",
        fields=arguments.LISTING | table(Field("all_workspaces", "boolean", "In every workspace.")),
        listed=("state", "workspace", "all_workspaces", "cursor"),
        output=listing.schema("runs", "batches"),
        annotations=READS,
        handler=lambda call: listing.list_work(call, ("runs", "batches")),
    ),
]
