"""The shapes of requests and replies: plain data, which a remote target carries unchanged.

Import this under `TYPE_CHECKING`, since making so many classes would slow every start. A status
passes through whole, so only the keys that Python looks at are listed for it.
"""

from collections.abc import Sequence
from typing import NotRequired, TypeAlias, TypedDict, final

from runward._model import shapes


class Scope(TypedDict):
    workspace: str
    #: None for the owner, who sees all.
    account: str | None
    #: Work in another workspace is not found.
    strict: bool


class Spec(shapes.CheckedSpec, total=False):
    """The checked fields of a run, of a task, or of a batch's defaults.

    runward itself adds the keys that are listed here, and `run_spec!` in the core explains them.
    """

    #: The target adds these when it reads the files that a run names.
    env_from_file: list[str]
    env_file_inherits: str
    env_file_stamp: list[str]
    session_id: str
    cwd_in_session: str
    cwd_link: str
    #: The core adds these to a finished run's request.
    is_repeat: bool
    same_inherited: object
    #: A policy or a sandbox adds these.
    pins_cwd: bool
    leftovers_timeout_s: float
    exact_paths: bool
    start_in: str
    project: str
    env_default_names: list[str]
    #: The command line adds this to a task.
    from_flags: list[str]
    #: A stack adds these to its services.
    awaits_port: bool
    stack_env_files: list[str]
    after_ready: list[str]
    after_success: list[str]
    after_stored: str


class BatchOptions(shapes.CheckedBatchOptions):
    defaults: Spec


class _Status(TypedDict):
    workspace: str
    account: NotRequired[str | None]
    state: str
    outcome: NotRequired[str | None]
    created_us: int
    ended_us: NotRequired[int | None]


@final
class RunStatus(_Status):
    run_id: str
    index: NotRequired[int]
    name: NotRequired[str]
    argv: NotRequired[list[str]]
    command: NotRequired[str]
    cwd: NotRequired[str]
    pid: NotRequired[int]
    sandbox_enforced: NotRequired[list[str]]
    #: It is unfinished, and a stop would run its `stop_command` outside any sandbox.
    has_unconfined_stop: NotRequired[bool]
    denied: NotRequired[list[dict[str, str]]]
    warnings: NotRequired[list[str]]
    stdin: str
    success: bool
    attempt: int
    stdout_bytes: int
    stderr_bytes: int
    stdout_dropped_bytes: int
    stderr_dropped_bytes: int


@final
class BatchStatus(_Status):
    batch_id: str
    name: NotRequired[str]
    open: NotRequired[bool]
    command: str
    cwd: str | None
    round: int
    total: int
    queued: int
    running: int
    succeeded: int
    failed: int
    skipped: int
    concurrency: int
    keeper_pid: NotRequired[int | None]
    leftovers_kept: NotRequired[int]


Status: TypeAlias = RunStatus | BatchStatus


class Empty(TypedDict):
    pass


class Description(TypedDict):
    version: str
    capabilities: dict[str, bool]


class About(TypedDict):
    #: A run's id or name, a batch's id, or BATCH_ID/TASK. For a start, the id that it is to have.
    id: str


class StatusReply(TypedDict):
    status: Status


class Launch(About, total=False):
    key: str | None
    #: `NAME=value` entries that replace inherited ones.
    env_defaults: list[str]
    #: Output that outgrows its cap is also kept whole, for one reading.
    spool: bool


class Start(Launch):
    spec: Spec
    #: In place of the spec's `input`, for this machine alone: bytes are slow to turn into text.
    input_bytes: NotRequired[bytes]
    #: Descriptors: standard input, two pipes, and any that the program inherits by their numbers.
    foreground: NotRequired[list[int]]
    #: The reply's status need hold nothing but `run_id`.
    id_only: NotRequired[bool]
    #: Nothing is started, and the reply is a `RehearsalReply`.
    rehearse: NotRequired[bool]


class RehearsalReply(TypedDict):
    #: Of the newest run with the request's name.
    status: RunStatus | None
    is_same_request: bool


class ReservePorts(TypedDict):
    names: list[str]
    #: The port that a name is to get, if that is free.
    preferred: NotRequired[dict[str, int]]
    must_be_free: NotRequired[list[int]]


class PortsReply(TypedDict):
    ports: list[int]


class Round(Launch, total=False):
    #: For this round alone.
    lifetime: str | None


class EnvFiles(TypedDict):
    """The variables of a batch's files, as `NAME=value` entries."""

    of_batch: NotRequired[list[str]]
    readings: list[list[str]]
    #: For the index of each task that has its own file, a position in `readings`.
    of_tasks: dict[str, int]


class Retry(Round, total=False):
    #: Read on the target, unless a guard has read them to judge them.
    env_files: EnvFiles
    tuning: shapes.CheckedRetune
    #: The names of the only tasks to run again.
    only: list[str]


class StartBatch(Round):
    options: BatchOptions
    tasks: list[Spec]
    #: In place of `tasks`, for this machine alone: a descriptor of their JSON, one on each line.
    task_file: NotRequired[int]


class Add(About):
    key: str | None
    tasks: list[Spec]
    close: bool


class AddReply(StatusReply):
    #: The index of the first new task.
    first: int


class Compare(About):
    #: Checked options and defaults that were given again.
    repeated: dict[str, object]
    tasks: NotRequired[list[Spec]]
    #: The retry's.
    timeout_s: NotRequired[float]
    #: The plan has its paths as they were given, as on Ray.
    as_given: NotRequired[bool]


class TaskName(TypedDict):
    index: int
    name: str


class CompareReply(TypedDict):
    #: Those of `repeated` that are not the batch's own. If there are any, no task was compared.
    other_options: list[str]
    replaces_timeouts: bool
    #: The defaults that have been erased: `input`, and each variable as `env.NAME`.
    erased: list[str]
    #: The batch's tasks that are among `tasks` and have not succeeded.
    again: list[TaskName]
    #: The positions in `tasks` of those that the batch does not have.
    new: list[int]


class Tune(About, shapes.CheckedTune):
    """With `priority`, the id is a task's. The reply has the status of its batch."""


Reading: TypeAlias = shapes.CheckedRead


class Polling(Reading, total=False):
    #: None for as long as it takes.
    wait_s: float | None
    until_output: str
    #: It is looked for only in what this attempt of a run, or a later one, has printed.
    from_attempt: int
    #: It is looked for in a finished run too, which then wakes on "output".
    scan_finished: bool
    #: The work counts as finished only once the leftovers that it kept are gone too.
    with_kept: bool
    until_port: int
    until_ready: bool
    #: The caller is held to a sandbox, so `until_ready` runs no command outside one.
    is_sandboxed: bool
    until_quiet_s: float
    #: Until more bytes than this are printed, or tasks finished. Quiet counts only after that.
    beyond: int


class Wait(About, Polling):
    pass


class WaitReply(StatusReply):
    woke_on: str


class Stop(About):
    grace_s: float
    kill_after_s: NotRequired[float | None]
    signal: NotRequired[str]
    key: NotRequired[str | None]


class StopReply(StatusReply):
    acknowledged: bool
    was_running: bool


class Restart(About):
    grace_s: float


class RestartReply(TypedDict):
    status: RunStatus
    #: For a finished run, which is left as it is: the request that starts it anew.
    spec: NotRequired[Spec]


class Read(About, Reading):
    pass


class ReadReply(TypedDict):
    status: RunStatus
    stdout: str
    stderr: str
    cursor: str
    omitted_bytes: int
    #: For each stream: the bytes that the view would have shown or searched, and are not stored.
    missing: NotRequired[list[int]]
    #: For each stream: whether bytes that are not UTF-8 were replaced.
    has_replaced: NotRequired[list[bool]]
    screen_cursor: NotRequired[list[int]]
    #: For a person who attaches: draw this, then follow the output from `position`.
    redraw: NotRequired[str]
    position: NotRequired[int]


class ReadBytes(About):
    stream: str
    position: int
    limit: int
    spool: NotRequired[bool]


class BytesReply(TypedDict):
    #: The first stored one at or after that asked for. With no data, it is the end.
    position: int
    data: bytes


class Input(shapes.CheckedInput, total=False):
    pid: int
    size: list[int]
    patient: bool


class Send(About, Input):
    pass


class SendReply(About):
    #: From just before the input.
    cursor: str


class List(TypedDict):
    batches: bool
    #: Empty for all.
    states: Sequence[str]
    limit: int
    cursor: NotRequired[str | None]
    name: NotRequired[str]
    finished_commands: NotRequired[int]
    count_elsewhere: NotRequired[bool]


class ListReply(TypedDict):
    items: list[Status]
    cursor: str | None
    #: With `count_elsewhere`: the unfinished runs and batches of each other workspace.
    elsewhere: NotRequired[dict[str, int]]


class Tasks(About):
    tallies: Sequence[str]
    as_finished: bool
    attempted: NotRequired[bool]
    printed: NotRequired[bool]
    remembered: NotRequired[bool]
    with_output: NotRequired[bool]
    start: int | None
    limit: int


class TasksReply(StatusReply):
    tasks: list[RunStatus]
    #: By a task's id: all of its stdout and stderr, with escapes for bytes that are not UTF-8.
    outputs: NotRequired[dict[str, list[str]]]
    next: int
    more: bool


class Forget(About):
    #: Pairs of a task's index and the number of its attempt.
    attempts: list[list[int]]


class ProcessesReply(TypedDict):
    processes: list[dict[str, object]]


class Details(TypedDict):
    ids: list[str]


class DetailsReply(TypedDict):
    #: For each id, the fields to add to its status.
    details: list[dict[str, object]]


class ReadLines(About):
    stderr: bool
    position: int
    #: Keep back a last line that has no end yet.
    hold_open: bool


class TimedLine(TypedDict):
    text: str
    at_us: int
    #: It was printed at that time or later.
    is_rough: bool


class LinesReply(TypedDict):
    attempt: int
    lines: list[TimedLine]
    next: int
    #: What is not stored, and came before these lines.
    omitted_bytes: int
    more: bool
    #: Bytes that are not UTF-8 were replaced.
    has_replaced: bool


class Limit(TypedDict, total=False):
    #: A request without it only reads. None lifts the limit.
    max_running: int | None
