"""The `agent_runs` set, whose name for a run's id is `run`."""

from __future__ import annotations

from runward._model import fields
from runward._model.fields import table
from runward.mcp.tools import arguments, listing, replies, runs
from runward.mcp.tools.tool import READS, RUNS_CODE, STOPS, Tool

_RUN = table(arguments.run_reference("run"))

TOOLS = [
    Tool(
        name="agent_runs_start",
        description=(
            "Start a program in a workspace, with the user's rights. Returns its id as run once it"
            " is running or queued. It goes on until it ends or agent_runs_cancel is called."
        ),
        fields=arguments.start_fields(0),
        listed=arguments.LISTED_FOR_ROOMY_START,
        output=replies.polled_schema("run"),
        annotations=RUNS_CODE,
        handler=lambda call: runs.start(call, call.pick(fields.RUN), 0, "run"),
    ),
    Tool(
        name="agent_runs_get",
        description="Read a run's status and output, and wait if asked. Works after it has ended.",
        fields=_RUN | arguments.POLL,
        required=("run",),
        output=replies.polled_schema("run"),
        annotations=READS,
        handler=lambda call: runs.poll(call, call.ref("run"), 0, "run"),
    ),
    Tool(
        name="agent_runs_list",
        description="Find a workspace's runs, ended ones too, newest first.",
        fields=arguments.LISTING,
        output=listing.schema("runs"),
        annotations=READS,
        handler=lambda call: listing.list_work(call, ("runs",), "run"),
    ),
    Tool(
        name="agent_runs_cancel",
        description=(
            "Stop a run: a queued one never starts, and a running one's whole process tree is"
            " ended. A run that has finished is unchanged."
        ),
        fields=_RUN | arguments.described(arguments.STOP, workspace="The run's workspace."),
        required=("workspace", "run", "idempotency_key"),
        output=replies.stopped_schema("run"),
        annotations=STOPS,
        handler=lambda call: runs.stop_and_report(call, "run", "run"),
    ),
]
