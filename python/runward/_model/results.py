"""What calls return. The command line and MCP print these same objects through `to_json`."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import field
from datetime import UTC, datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

from runward._base.errors import Error, InvalidArgumentError
from runward._base.frozen import Record, record, replaced

if TYPE_CHECKING:
    from runward._model import wire


class _Time:
    """A field that is made from the wire's microseconds when it is first read, as few are."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self._source = name, name.replace("_at", "_us")

    def __get__(self, owned: object, owner: type) -> Any:
        microseconds = None if owned is None else vars(owned).get(self._source)
        if microseconds is None:
            return None
        return vars(owned).setdefault(self._name, datetime.fromtimestamp(microseconds / 1e6, UTC))


def _time() -> Any:
    return _Time()


class _Warnings:
    """A list that the wire leaves out when it is empty."""

    def __get__(self, owned: object, owner: type) -> Any:
        return () if owned is None else []


def _warnings() -> Any:
    return _Warnings()


class State(StrEnum):
    """How far a run, a task or a batch has got. Each member equals its name in lower case.

    Attributes:
        QUEUED: It waits for its turn, for a dependency or for its next attempt.
        RUNNING: It has started.
        STOPPING: runward is ending it.
        FINISHED: It has an outcome.
    """

    QUEUED = "queued"
    RUNNING = "running"
    STOPPING = "stopping"
    FINISHED = "finished"


class Outcome(StrEnum):
    """How a run or a task ended. Each member equals its name in lower case.

    If runward ended it, the first cause is the outcome, even if the program then exited with 0.

    Attributes:
        EXITED: It ended by itself, with an `exit_code`. Only 0 is a success.
        CRASHED: A signal that dumps core ended it, such as SIGSEGV.
        KILLED: Another signal ended it, which was not part of a stop by runward.
        STOPPED: It was stopped.
        TIMEOUT: It reached `timeout_s` or `idle_timeout_s`.
        LIMIT: It broke a limit, which `error` names.
        EXEC_FAILED: It never started. `error` has the reason.
        SKIPPED: It never ran, because a dependency failed or its batch reached a maximum.
        UNHEALTHY: It was not ready in time, or failed its health checks.
        LOST: Its supervision died or the machine restarted, so the result cannot be known.
    """

    EXITED = "exited"
    CRASHED = "crashed"
    KILLED = "killed"
    STOPPED = "stopped"
    TIMEOUT = "timeout"
    LIMIT = "limit"
    EXEC_FAILED = "exec_failed"
    SKIPPED = "skipped"
    UNHEALTHY = "unhealthy"
    LOST = "lost"


class BatchOutcome(StrEnum):
    """How a batch ended. Each member equals its name in lower case.

    Attributes:
        COMPLETED: Every task succeeded, or the batch reached `max_successes`.
        FAILED: Some task did not succeed.
        STOPPED: The batch was stopped before it was done.
        LOST: The result of some task cannot be known.
    """

    COMPLETED = "completed"
    FAILED = "failed"
    STOPPED = "stopped"
    LOST = "lost"


_STATES = {state.value: state for state in State}
_OUTCOMES = {outcome.value: outcome for outcome in Outcome}
_BATCH_OUTCOMES = {outcome.value: outcome for outcome in BatchOutcome}


R = TypeVar("R", bound=Record)


def from_wire(
    kind: type[R],
    reply: Mapping[str, Any],
    /,
    **more: object,
) -> R:
    """A result made from a target's reply, and from `more` fields."""
    # __init__ would cost more than all the rest of a status call.
    made = object.__new__(kind)
    values = {**reply, **more}
    if "state" in reply:
        values["state"] = _STATES[reply["state"]]
        if outcome := reply.get("outcome"):
            values["outcome"] = (_BATCH_OUTCOMES if kind is BatchStatus else _OUTCOMES)[outcome]
    object.__setattr__(made, "__dict__", values)
    return made


@record
class Status(Record):
    """A run or a task at one moment. The status of a finished attempt never changes.

    A field that has no value is None. Times are in UTC.

    Attributes:
        run_id: The run's id, or `BATCH_ID/NAME` for a task.
        name: The name that it was given. A task that was given none is named by its index.
        state: How far it has got.
        outcome: How it ended, once it has finished.
        success: True if it ended by itself with exit code 0.
        exit_code: The program's exit code, if it exited.
        signal: The name of the signal that ended the program, if one did.
        error: The reason for an outcome that needs one, such as the limit that was broken. For
            a running service, why it has ceased to be ready.
        errno: The system's error number, if the program could not be executed.
        argv: The program and its arguments, if it was given as a list.
        command: The line for the shell, if it was given as one.
        cwd: Its working directory, unless it has a `scratch_path`.
        scratch_path: The directory that this attempt started in, for work with `scratch`.
        warm: For a task of a warm batch, whether this attempt had a warm start.
        stdin: Its kind of input: "closed", "pipe" or "pty".
        workspace: The workspace that it belongs to.
        target: Where it runs.
        account: The account that started it through a shared server.
        index: A task's position in its batch, from 0.
        priority: A task's priority.
        labels: A task's own values, as they were given.
        title: What lists show in place of the command: a task's title, or the agent's own words.
        shell_host: The agent's host, for a command of `runward-shell` and for what it has left.
        owner_pid: The process whose end stops it.
        attempt: 1, and one more for each restart or retry.
        previous_outcome: How the attempt before this one ended, for a run that was restarted.
        previous_exit_code: The exit code of that attempt.
        changed: The watched file whose change caused this attempt, and how many others changed.
        awaits_change: True while a watched run is queued until one of its files changes.
            `error` says how the last attempt failed, if it did.
        ready: Whether a service has passed its readiness checks.
        port: The port that a service was given as `$PORT`.
        pid: The program's process id. Never signal it yourself, since ids are used again.
        runner_pid: The id of the process that supervises it.
        created_at: When it was asked for.
        started_at: When the program started.
        deadline_at: When `timeout_s` runs out.
        restart_at: When the next attempt is due.
        ended_at: When it finished.
        duration_s: How long it ran.
        cpu_s: The CPU time of the whole tree. Before the end, it comes only with `details`.
        max_rss_bytes: The most resident memory that its largest process had.
        ports: The TCP ports that the tree listens on. It comes only with `details`.
        rss_bytes: The tree's resident memory. It comes only with `details`.
        last_line: The last line of output, cut at 200 characters. It comes only with `details`.
        stdout_bytes: How many bytes it has printed on stdout.
        stderr_bytes: How many bytes it has printed on stderr.
        stdout_dropped_bytes: How many of `stdout_bytes` were not kept.
        stderr_dropped_bytes: How many of `stderr_bytes` were not kept.
        output_pruned: True if its output has been removed, by pruning or by `forget`.
        output_error: Why some output could not be stored, such as a full disk.
        leftovers_killed: How many processes were ended after the program had exited.
        leftovers_run_id: The run that took over what the program left running.
        leftovers_of: The run or task whose leftovers this run took over.
        tree_clean: True only if its tree is proven to be empty.
        sandbox_enforced: What the kernel confined, such as "files".
        denied: What the sandbox refused: up to 20 of `{"kind": ..., "what": ...}`.
        warnings: Short sentences on anything that was ended, cut or guessed.
        reused: True from a call that started nothing, because its name or key stood for this run.
        woke_on: What ended a wait that had a condition: "output", "port", "ready", "quiet",
            "awaits_change", "finished" or "timeout".

    Example:
        >>> status = sup.start("exit 3", shell=True).wait()
        >>> status.outcome == "exited", status.exit_code, status.success
        (True, 3, False)
        >>> status.to_json()["state"]
        'finished'
    """

    run_id: str
    name: str | None = None
    state: State
    outcome: Outcome | None = None
    success: bool = False
    exit_code: int | None = None
    signal: str | None = None
    error: str | None = None
    errno: int | None = None
    argv: list[str] | None = None
    command: str | None = None
    cwd: str | None = None
    stdin: str = "closed"
    workspace: str
    target: str
    account: str | None = None
    index: int | None = None
    priority: int | None = None
    labels: dict[str, Any] | None = None
    title: str | None = None
    scratch_path: str | None = None
    warm: bool | None = None
    shell_host: str | None = None
    owner_pid: int | None = None
    attempt: int = 1
    previous_outcome: str | None = None
    previous_exit_code: int | None = None
    changed: str | None = None
    awaits_change: bool | None = None
    ready: bool | None = None
    port: int | None = None
    pid: int | None = None
    runner_pid: int | None = None
    created_at: datetime = _time()
    started_at: datetime | None = _time()
    deadline_at: datetime | None = _time()
    restart_at: datetime | None = _time()
    ended_at: datetime | None = _time()
    duration_s: float | None = None
    cpu_s: float | None = None
    max_rss_bytes: int | None = None
    ports: list[int] | None = None
    rss_bytes: int | None = None
    last_line: str | None = None
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    stdout_dropped_bytes: int = 0
    stderr_dropped_bytes: int = 0
    output_pruned: bool | None = None
    output_error: str | None = None
    leftovers_killed: int | None = None
    leftovers_run_id: str | None = None
    leftovers_of: str | None = None
    tree_clean: bool | None = None
    sandbox_enforced: list[str] | None = None
    denied: list[dict[str, str]] | None = None
    warnings: list[str] = _warnings()
    reused: bool | None = field(default=None, compare=False)
    woke_on: str | None = field(default=None, compare=False)

    @property
    def id(self) -> str:
        """The same as `run_id`. A `BatchStatus` has an `id` too."""
        return self.run_id

    @property
    def command_line(self) -> str:
        """The command as one would type it, or its `title`. It is for people to read."""
        import shlex

        if self.title:
            return self.title
        return self.command if self.command is not None else shlex.join(self.argv or ())

    def describe_ending(self) -> str:
        """Says in a few words how the run ended.

        Returns:
            A phrase for a message, or the state if the run has not finished.

        Example:
            >>> sup.run("exit 3", shell=True).describe_ending()
            'exited with code 3'
        """
        reason = f" ({self.error})" if self.error else ""
        if self.awaits_change and self.state is State.QUEUED:
            return f"awaits a change{reason}"
        if self.outcome is Outcome.EXITED:
            return f"exited with code {self.exit_code}{reason}"
        if self.outcome in (Outcome.CRASHED, Outcome.KILLED):
            return f"{self.outcome} by {self.signal}{reason}"
        return f"{self.outcome}: {self.error}" if self.error else str(self.outcome or self.state)


@record
class Completed(Status):
    r"""A finished run with its output. It has every field of `Status`.

    Example:
        >>> done = sup.run("echo result; echo warning >&2", shell=True)
        >>> done.success, done.stdout, done.stderr
        (True, b'result\n', b'warning\n')
    """

    _streams: tuple[bytes, bytes] = field(repr=False, compare=False)
    _gaps: tuple[Error | None, Error | None] = field(
        default=(None, None), repr=False, compare=False
    )

    @property
    def stdout(self) -> bytes:
        """The exact bytes of stdout. Reading it raises `OutputGapError` if some are not stored."""
        return self.output("stdout")

    @property
    def stderr(self) -> bytes:
        """The exact bytes of stderr. Reading it raises `OutputGapError` if some are not stored."""
        return self.output("stderr")

    def output(
        self, stream: Literal["stdout", "stderr"] = "stdout", partial: bool = False
    ) -> bytes:
        r"""Gives the bytes of one stream. They are part of this result, so nothing is read.

        Args:
            stream: Which of the two streams to give.
            partial: If some bytes were not stored, return the rest in place of raising an error.
                Past `max_output_bytes`, the rest is the start of the stream and then its end.

        Returns:
            The exact bytes.

        Raises:
            OutputGapError: Some of the bytes were not stored, and `partial` is false.

        Example:
            >>> done = sup.run(["seq", "100000"], max_output_bytes=1000)
            >>> kept = done.output(partial=True)
            >>> kept[:4], kept[-7:], len(kept) + done.stdout_dropped_bytes == done.stdout_bytes
            (b'1\n2\n', b'100000\n', True)
        """
        if stream not in ("stdout", "stderr"):
            raise InvalidArgumentError(f"stream must be stdout or stderr, not {stream!r:.80}")
        if not partial and (gap := self._gaps[stream == "stderr"]):
            raise gap
        return self._streams[stream == "stderr"]


def with_streams(
    status: Status, streams: Sequence[bytes], gaps: Sequence[Error | None] = (None, None)
) -> Completed:
    """`streams` are what is stored of stdout and stderr. `gaps` say why either is not whole."""
    return from_wire(Completed, {}, **vars(status), _streams=tuple(streams), _gaps=tuple(gaps))


@record
class BatchStatus(Record):
    """A batch at one moment. The seven counts, `queued` to `lost`, always add up to `total`.

    A field that has no value is None. Times are in UTC.

    Attributes:
        batch_id: The batch's id.
        name: The name that it was given.
        state: How far it has got.
        outcome: How it ended, once it has finished.
        open: True while it waits for more tasks, and otherwise None.
        total: How many tasks it has so far.
        queued: How many tasks wait to start.
        running: How many are running.
        succeeded: How many ended by themselves with exit code 0.
        failed: How many ended in a way that no other count covers.
        stopped: How many were stopped, whether or not they had started.
        skipped: How many never ran, because a dependency failed or a maximum was reached.
        lost: How many have a result that cannot be known.
        error: Why the batch stopped itself, such as a full disk.
        command: The start of its first task's command, to tell batches apart in a list.
        cwd: The directory of the tasks that have none of their own.
        concurrency: How many tasks may run at once. It is 0 while the batch is paused.
        round: 1, and one more for each `Batch.retry`.
        workspace: The workspace that it belongs to.
        target: Where it runs.
        account: The account that started it through a shared server.
        keeper_pid: The id of the process that schedules its tasks.
        leftovers_kept: How many runs have taken over the leftovers of its tasks.
        reused: True from a call that started nothing, because its name or key stood for this
            batch.
        warnings: Short sentences on anything that was ended, cut or guessed.
        created_at: When it was asked for.
        ended_at: When it finished.

    Example:
        >>> status = sup.start_batch([["true"], ["true"], ["false"]]).wait()
        >>> status.total, status.succeeded, status.failed, status.success
        (3, 2, 1, False)
    """

    batch_id: str
    name: str | None = None
    state: State
    outcome: BatchOutcome | None = None
    open: bool | None = None
    total: int
    queued: int
    running: int
    succeeded: int
    failed: int
    stopped: int
    skipped: int
    lost: int
    error: str | None = None
    command: str = ""
    cwd: str | None = None
    concurrency: int
    round: int = 1
    workspace: str
    target: str
    account: str | None = None
    keeper_pid: int | None = None
    leftovers_kept: int | None = None
    reused: bool | None = field(default=None, compare=False)
    warnings: list[str] = _warnings()
    created_at: datetime = _time()
    ended_at: datetime | None = _time()

    @property
    def id(self) -> str:
        """The same as `batch_id`. A `Status` has an `id` too."""
        return self.batch_id

    @property
    def success(self) -> bool:
        """True if the outcome is `completed`."""
        return self.outcome is BatchOutcome.COMPLETED


def status_from_wire(status: "wire.Status", target: str) -> Status | BatchStatus:
    if "batch_id" in status:
        return from_wire(BatchStatus, status, target=target)
    return from_wire(Status, status, target=target)


def id_of(status: "wire.Status") -> str:
    return status["batch_id"] if "batch_id" in status else status["run_id"]


class RunFailedError(Error):
    r"""A run under `Supervisor.run` with `check`, or a service of `Supervisor.up`, has failed.

    Its hint shows the last lines that the program printed.

    Attributes:
        status: The run that failed, with its output. Of several services, it is the first.

    Example:
        >>> try:
        ...     sup.run("echo 'no disk' >&2; exit 3", shell=True, check=True)
        ... except runward.RunFailedError as error:
        ...     print(error.status.exit_code, error.status.stderr)
        3 b'no disk\n'
    """

    code = "run_failed"
    status: Completed


StatusT = TypeVar("StatusT", bound=Status | BatchStatus, covariant=True)


@record
class StopResult(Record, Generic[StatusT]):
    """What `Run.stop` or `Batch.stop` achieved.

    Attributes:
        status: The `Status` or `BatchStatus` when the call returned.
        acknowledged: True if the work and its kept leftovers have ended. If it is false,
            `grace_s` ran out first and the stop goes on.
        was_running: False if there was nothing left to end.

    Example:
        >>> run = sup.start(["sleep", "60"])
        >>> run.stop().was_running, run.stop().was_running
        (True, False)
    """

    status: StatusT
    acknowledged: bool
    was_running: bool


class Provenance(NamedTuple):
    """What runward remembers of how an `Output` was read. Users do not see it."""

    #: The cursor that it was read from.
    since: str | None = None
    #: For each stream: its part of `missing_bytes`, and whether it had bytes that are not UTF-8.
    missing: Sequence[int] = (0, 0)
    has_replaced: Sequence[bool] = (False, False)
    #: What the wait or the input added: warnings, and a part of `omitted_bytes`.
    hints: tuple[str, ...] = ()
    unread_bytes: int = 0


@record
class Output(Record):
    """Readable text from `Run.read`, `Run.poll` or `Run.send`.

    Attributes:
        status: The run's status just before the text was read. Hints about this call are in its
            `warnings`.
        stdout: The text of stdout. With a terminal or `merge_output`, it has both streams.
        stderr: The text of stderr.
        cursor: Where the text ends. Pass it to the next call to get only what is new.
        omitted_bytes: How many bytes of output the text leaves out.
        missing_bytes: How many of those would have been shown or searched, but are not stored.
        redrawn_bytes: The size of the frames that were drawn over. `grep` still searches them.
        more: True if another page is there to be read.
        matches: With `grep`, how many lines matched in what was searched.
        woke_on: What ended the wait before the read, as in `Status`.
        screen_cursor: In the "screen" view, the row and column of the terminal's cursor, from 0.

    Example:
        >>> output = sup.start(["seq", "100000"]).poll(wait_s=10, max_bytes=200)
        >>> lines = output.stdout.splitlines()
        >>> lines[0], lines[-1], output.omitted_bytes > 0
        ('1', '100000', True)
    """

    status: Status
    stdout: str
    stderr: str
    cursor: str
    omitted_bytes: int
    missing_bytes: int | None = None
    redrawn_bytes: int | None = None
    more: bool = False
    matches: int | None = None
    woke_on: str | None = None
    screen_cursor: list[int] | None = None
    _provenance: Provenance = field(default=Provenance(), repr=False, compare=False)

    def __getstate__(self) -> dict[str, object]:
        # A pickle that named a private class would not open once that class had moved.
        return {name: value for name, value in vars(self).items() if name != "_provenance"}


def output_from_wire(
    reply: "wire.ReadReply", target: str, since: str | None, woke_on: str | None
) -> Output:
    missing = reply.get("missing", (0, 0))
    return from_wire(
        Output,
        reply,
        status=from_wire(Status, reply["status"], target=target),
        woke_on=woke_on,
        missing_bytes=sum(missing) or None,
        _provenance=Provenance(since, missing, reply.get("has_replaced", (False, False))),
    )


def provenance_of(output: Output) -> Provenance:
    return output._provenance


def with_provenance(output: Output, **changes: Any) -> Output:
    return replaced(output, {"_provenance": output._provenance._replace(**changes)})


@record
class Process(Record):
    """One live process of a run's tree, from `Run.processes`.

    Attributes:
        run_id: The run or task that it belongs to.
        pid: Its process id, which `Run.signal` takes.
        parent_pid: Its parent's process id.
        command: Its command line.
        cpu_s: The CPU time that it has used.
        rss_bytes: Its resident memory.
    """

    run_id: str
    pid: int
    parent_pid: int
    command: str
    cpu_s: float
    rss_bytes: int


@record
class TargetInfo(Record):
    """A target and what it can do, from `Supervisor.targets`.

    Attributes:
        name: What to pass as `target`.
        kind: "local", "ssh" or "ray".
        reachable: Whether it answered.
        capabilities: Whether it has each ability, such as "sandbox" or "max_memory_mb".
        version: The version of runward there.
        error: Why it did not answer.
    """

    name: str
    kind: str
    reachable: bool
    capabilities: dict[str, bool] = dataclasses.field(default_factory=dict)
    version: str | None = None
    error: str | None = None


@record
class Pruned(Record):
    """What `Supervisor.prune` removed, or with `dry_run` would remove.

    Attributes:
        removed: How many runs and batches were removed whole.
        outputs_removed: How many lost their output, and kept their status.
        sessions_removed: How many sessions were removed.
        caches_removed: How many of the sandboxes' caches and lasting temporary directories were
            removed. Their bytes are not counted.
        freed_bytes: The space that this freed.
        remaining_bytes: The space that the stored work still takes.
        warnings: What was left because it could not be read or removed.
    """

    removed: int
    outputs_removed: int
    sessions_removed: int
    caches_removed: int
    freed_bytes: int
    remaining_bytes: int
    warnings: list[str] = _warnings()


class Page(NamedTuple, Generic[StatusT]):
    items: list[StatusT]
    #: None on the last page.
    cursor: str | None


class TaskPage(NamedTuple):
    status: BatchStatus
    tasks: list[Status]
    next: int
    more: bool
    #: By a task's id: all of its stdout and stderr. It has only some tasks, and only on request.
    outputs: Mapping[str, Sequence[bytes]]
