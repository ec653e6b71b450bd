"""The `core` set's tools for batches."""

from __future__ import annotations

from runward._base.ops import Op
from runward._client import batches
from runward._client.batches import retry_batch, start_batch
from runward._client.listing import page_of_tasks
from runward._client.routing import Ref
from runward._client.waiting import wait_for
from runward._model import fields
from runward._model.fields import table
from runward._model.results import BatchStatus, Outcome, State, Status
from runward.mcp.budget import PAGING_BYTES, RESULT_BYTES, SUMMARY_BYTES, size_of
from runward.mcp.defaults import with_agent_defaults
from runward.mcp.tools import arguments, replies, runs
from runward.mcp.tools.schemas import STRING, array_of, object_of
from runward.mcp.tools.tool import READS, RUNS_CODE, STOPS, Call, TaskList, Tool

_START_WAIT_S = 1.0
_FIRST_FAILURES = 5
#: More rows than this cannot fit a result.
_MAX_ROWS = 100
_EXCERPT_BYTES = 200
_LABELS_BYTES = 500
_BATCH_ID = table(arguments.BATCH_ID)
_TASK_ROWS = array_of(object_of(replies.RUN_PROPERTIES | {"name": STRING}, "run_id", "state"))
_REQUIRED = ("batch_id", "state", "total", *fields.TALLIES)
_SUMMARY = object_of(replies.BATCH_PROPERTIES | {"failures": _TASK_ROWS}, *_REQUIRED)
_PAGING = table(
    fields.TASK_FILTER._replace(help="Only these tasks."),
    arguments.LISTING["limit"],
    arguments.PAGE_CURSOR,
)


def _has_failed(task: Status) -> bool:
    return task.state is State.FINISHED and not task.success and task.outcome is not Outcome.STOPPED


def _rows(call: Call, tasks: list[Status], room: int) -> Op[list[dict[str, object]]]:
    """The first tasks that fit. One that failed comes with a little of its output."""
    rows = []
    for task in tasks:
        row = replies.brief_reply(task, "duration_s", "labels")
        if size_of(row.get("labels")) > _LABELS_BYTES:
            row["labels"] = {"omitted": "too large for a list; run_poll has them"}
        if _has_failed(task):
            row |= yield from replies.excerpts(call.client, task, _EXCERPT_BYTES)
        if (room := room - size_of(row) - 2) < 0:
            break
        rows.append(row)
    return rows


def _summarize(
    call: Call, status: BatchStatus, wait_s: float = _START_WAIT_S
) -> Op[dict[str, object]]:
    ref = Ref.of(status)
    yield from wait_for(call.client, ref, {"wait_s": call.seconds("wait_s", wait_s)})
    page = yield from page_of_tasks(
        call.client, ref, limit=_FIRST_FAILURES, tallies=("failed", "lost")
    )
    reply = replies.status_reply(page.status, call)
    room = SUMMARY_BYTES - size_of(reply) - PAGING_BYTES
    return reply | {"failures": (yield from _rows(call, page.tasks, room))}


def _start(call: Call) -> Op[dict[str, object]]:
    tasks = call.arguments["tasks"]
    options = with_agent_defaults(call.client, call.pick(fields.BATCH), tasks)
    status = yield from start_batch(call.client, tasks, options)
    return (yield from runs.once_started(Ref.of(status), _summarize(call, status)))


def _retry(call: Call) -> Op[dict[str, object]]:
    given = fields.RETRY.pick(call.arguments)
    status = yield from retry_batch(call.client, call.ref("batch_id"), given)
    return (yield from runs.once_started(Ref.of(status), _summarize(call, status)))


def _add(call: Call) -> Op[dict[str, object]]:
    tasks, given = call.arguments["tasks"], fields.ADD.pick(call.arguments)
    added = yield from batches.add(call.client, call.ref("batch_id"), tasks, given)
    summary = _summarize(call, added.status, 0)
    reply = yield from runs.once_started(Ref.of(added.status), summary)
    return reply | {"added": len(added.names), "first_index": added.first}


def _set(call: Call) -> Op[dict[str, object]]:
    ref, given = call.ref("batch_id"), fields.TUNE.pick(call.arguments)
    if "task" in call.arguments:
        ref = ref._replace(id=f"{ref.id}/{call.arguments['task']}")
    # A model under a strict schema fills in 0 for the one that cannot apply.
    if "/" in ref.id and given.get("concurrency") == 0:
        del given["concurrency"]
    if "/" not in ref.id and given.get("priority") == 0:
        del given["priority"]
    status = yield from batches.tune(call.client, ref, given)
    return replies.status_reply(status)


def _poll(call: Call) -> Op[dict[str, object]]:
    start, status = replies.position_in(call), (yield from runs.find_batch(call))
    if wait_s := call.seconds("wait_s", 0):
        yield from wait_for(call.client, Ref.of(status), {"wait_s": wait_s})
    page = yield from page_of_tasks(
        call.client,
        Ref.of(status),
        start=start,
        limit=min(int(call.arguments.get("limit", _MAX_ROWS)), _MAX_ROWS),
        tallies=[call.arguments["filter"]] if "filter" in call.arguments else [],
    )
    reply = replies.status_reply(page.status)
    # Whoever only checks on a batch gets a summary; whoever looks through its tasks, full pages.
    size = RESULT_BYTES if call.pick(_PAGING) else SUMMARY_BYTES
    reply["tasks"] = rows = yield from _rows(call, page.tasks, size - size_of(reply) - PAGING_BYTES)
    if len(rows) < len(page.tasks):
        reply["cursor"] = str(page.tasks[len(rows)].index)
    elif page.more:
        reply["cursor"] = str(page.next)
    return reply


def _stop(call: Call) -> Op[dict[str, object]]:
    status = yield from runs.find_batch(call)
    return replies.stop_reply((yield from runs.stop(call, Ref.of(status))))


_TASK_FIELDS = arguments.described(
    fields.TASK | arguments.PROGRAM,
    name="Default: its index.",
    depends_on="Tasks to succeed first.",
)
_TASKS = TaskList(
    "Each may also have priority and labels.",
    {name: _TASK_FIELDS[name] for name in ("command", "argv", "name", "depends_on", "files")},
    fields.TASK | fields.PLACEMENT,
)
_MORE_TASKS = _TASKS._replace(
    help="As in batch_start, with the same fields.", item_fields=table(_TASK_FIELDS["command"])
)
_OPTIONS = arguments.described(
    fields.BATCH_OPTIONS,
    concurrency="Tasks at once (default: CPUs).",
    retries="For each failed task.",
    open="Stay open for batch_add.",
    name="Usable as its id.",
    warm="Start Python tasks faster, by forking.",
    preload="Modules to import once for all Python tasks.",
)
_RETRY = arguments.described(
    {name: fields.RETRY[name] for name in (*fields.RETUNE, "tasks")}
    # So that a 0 which only fills the field in does not lift the batch's deadline.
    | table(fields.RETRY["timeout_s"]._replace(minimum=0.001)),
    timeout_s="A new deadline for each task.",
)
_LISTED_FOR_START = (
    "concurrency", "retries", "max_failures", "open", "cwd", "timeout_s", "sandbox", "scratch",
    "max_stack_mb", "warm", "preload", "wait_s", "idempotency_key",
)  # fmt: skip
_DEFAULTS = {name: arguments.PROGRAM[name] for name in fields.BATCH_DEFAULTS}

TOOLS = [
    Tool(
        name="batch_start",
        description=(
            "Run many commands in parallel. Returns counts and the first failures. The program"
            " arguments of run_start (env, limits...) go in a task, or beside tasks as defaults."
        ),
        fields={"tasks": _TASKS}
        | _OPTIONS
        | _DEFAULTS
        | arguments.PLACEMENT
        | table(arguments.wait_field(_START_WAIT_S)),
        listed=_LISTED_FOR_START,
        implied=_DEFAULTS,
        required=("tasks",),
        output=_SUMMARY,
        annotations=RUNS_CODE,
        handler=_start,
    ),
    Tool(
        name="batch_poll",
        description="Wait for a batch, ended or not, and page its tasks. run_poll reads a task.",
        fields=_BATCH_ID | table(arguments.wait_field(0)) | _PAGING | arguments.PLACE,
        listed=("wait_s", "filter", "cursor"),
        required=("batch_id",),
        output=object_of(
            replies.BATCH_PROPERTIES | {"tasks": _TASK_ROWS, "cursor": STRING}, *_REQUIRED, "tasks"
        ),
        annotations=READS,
        handler=_poll,
    ),
    Tool(
        name="batch_add",
        description="Add tasks, all or none, to a batch that is open or still running.",
        fields=_BATCH_ID
        | {"tasks": _MORE_TASKS}
        | table(fields.CLOSE._replace(help="These are the last."), arguments.wait_field(0))
        | arguments.KEY
        | arguments.PLACE,
        listed=("close", "idempotency_key"),
        required=("batch_id", "tasks"),
        output=_SUMMARY,
        annotations=RUNS_CODE,
        handler=_add,
    ),
    Tool(
        name="batch_set",
        description="Set a batch's concurrency or a queued task's priority, or close the batch.",
        fields=_BATCH_ID
        | fields.TUNE
        | table(fields.TASK["name"]._replace(name="task", help="The task to give priority."))
        | arguments.PLACE,
        listed=("concurrency", "close", "task", "priority"),
        required=("batch_id",),
        output=object_of(replies.BATCH_PROPERTIES, *_REQUIRED),
        annotations=RUNS_CODE,
        handler=_set,
    ),
    Tool(
        name="batch_stop",
        description="End a batch's running tasks and start no more. Ended ones are unchanged.",
        fields=_BATCH_ID | arguments.STOP,
        listed=("idempotency_key",),
        required=("batch_id",),
        output=object_of(
            replies.BATCH_PROPERTIES | replies.STOP_PROPERTIES, *_REQUIRED, "acknowledged"
        ),
        annotations=STOPS,
        handler=_stop,
    ),
    Tool(
        name="batch_retry",
        description="Run again the tasks of a finished batch that did not succeed.",
        fields=_BATCH_ID
        | _RETRY
        | table(arguments.wait_field(_START_WAIT_S))
        | arguments.KEY
        | arguments.PLACE,
        listed=("wait_s", "idempotency_key"),
        required=("batch_id",),
        output=_SUMMARY,
        annotations=RUNS_CODE,
        handler=_retry,
    ),
]
