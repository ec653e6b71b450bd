"""The blocking API. `make generate` writes `runward.aio` from it, docstrings included.

The tests run every example, as it stands here and turned async. In an example, `sup` is an open
`Supervisor`, and `runward` has been imported.
"""

from __future__ import annotations

import builtins
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Self, Unpack, overload

from runward._base.ops import run_blocking
from runward._client.administration import (
    describe_targets,
    prune_store,
    running_limit,
    set_running_limit,
)
from runward._client.batches import add, retry_batch, start_batch, tune
from runward._client.completions import Completions, Taken
from runward._client.details import with_details
from runward._client.exact import Follower, exact_output
from runward._client.handles import Handle, Holder, refs_of
from runward._client.listing import list_newest, list_processes, page_of_tasks
from runward._client.namesakes import stop_as_named
from runward._client.output import poll_output, read_output
from runward._client.routing import Client, Ref, expect
from runward._client.runs import launch, restart_run, run_to_end
from runward._client.sending import deliver, send_input
from runward._client.stacks.handle import StackHandle, bring_up
from runward._client.stopping import end
from runward._client.waiting import run_status, status_of, wait_for, wait_many
from runward._model.fields import DEFAULT_GRACE_S, DEFAULT_RESTART_GRACE_S
from runward._model.requests import Args, Task, with_program
from runward._model.results import (
    BatchStatus,
    Completed,
    Output,
    Process,
    Pruned,
    Status,
    StopResult,
    TargetInfo,
)
from runward._types import BatchFields, Polling, Reading, RetryFields, RunFields, Until

if TYPE_CHECKING:
    from runward._model import shapes


class Run(Handle):
    """A run, or one task of a batch. `Supervisor.start` and `Supervisor.get` return one.

    It holds only an id, so any number of them may stand for one run, in any process. Once the
    run has been pruned, its methods raise `NotFoundError`.

    Leaving its `with` block stops the run and any leftovers that it kept, and waits until
    all of them are gone.

    Attributes:
        id: The run's id, or `BATCH_ID/NAME` for a task.

    Example:
        >>> with sup.start("sleep 60 & sleep 60", shell=True) as run:
        ...     pass
        >>> status = run.status()
        >>> print(status.outcome, status.tree_clean)
        stopped True
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        run_blocking(end(self._client, self._ref))

    def status(self, *, details: bool = False) -> Status:
        """Reads the run's status, without waiting.

        Args:
            details: Also fill in `ports`, `rss_bytes`, `last_line` and the `cpu_s` so far. That
                costs a scan of the process table.

        Returns:
            The status at this moment.

        Example:
            >>> run = sup.start(["seq", "3"])
            >>> status = run.wait()
            >>> status = run.status(details=True)
            >>> print(status.state, status.last_line)
            finished 3
        """
        return run_blocking(run_status(self._client, self._ref, details=details))

    def wait(
        self, wait_s: float | None = None, *, cursor: str | None = None, **until: Unpack[Until]
    ) -> Status:
        """Waits until the run finishes, a condition is met or the time is up.

        Running out of time raises nothing. Giving up the wait leaves the run alone.

        Args:
            wait_s: The longest to wait. None is no limit.
            cursor: From an earlier read. `until_output` then matches only what came after it.
            **until: Conditions, any of which also ends the wait: a regex is printed, the run
                listens on a port, it is ready, or it has been quiet for some seconds.

        Returns:
            The status when the wait ended. If a condition was given, `woke_on` says what ended
            the wait.

        Raises:
            InvalidArgumentError: `until_output` is not a valid regex.

        Example:
            >>> with sup.start("echo listening; sleep 60", shell=True) as run:
            ...     status = run.wait(10, until_output="listening")
            >>> print(status.state, status.woke_on)
            running output
        """
        given: shapes.Waiting = {"wait_s": wait_s, "cursor": cursor, **until}
        return expect(Status, run_blocking(wait_for(self._client, self._ref, given)))

    def stop(
        self,
        grace_s: float = DEFAULT_GRACE_S,
        *,
        kill_after_s: float | None = None,
        signal: str | int | None = None,
        idempotency_key: str | None = None,
    ) -> StopResult[Status]:
        """Ends the run's whole tree, and any leftovers that it kept.

        Each process gets the run's `stop_signal`, and whatever is left gets KILL after
        `kill_after_s`. A queued run never starts. It is no error to stop a run that has finished.

        If `Supervisor.get` found the run by its name, the stop also ends the leftovers of earlier
        work with that name.

        Args:
            grace_s: How long this call waits for the end. The stop goes on after that.
            kill_after_s: The time until KILL, in place of the run's own. 0 kills at once.
            signal: The first signal, in place of the run's `stop_signal`.
            idempotency_key: A repeat of the call with this key acts only once.

        Returns:
            The run's `status`, and in `acknowledged` whether it ended within `grace_s`.

        Example:
            >>> run = sup.start("setsid sleep 60 & sleep 60", shell=True)
            >>> stop = run.stop()
            >>> stop.acknowledged, stop.status.tree_clean
            (True, True)
        """
        given: shapes.Stop = {
            "grace_s": grace_s,
            "kill_after_s": kill_after_s,
            "signal": signal,
            "idempotency_key": idempotency_key,
        }
        return run_blocking(stop_as_named(self._client, self._ref, self._found_as, given))

    def restart(self, grace_s: float = DEFAULT_RESTART_GRACE_S) -> Run:
        """Ends the tree as a stop would, and starts the program again.

        An unfinished run keeps its id, and begins its next attempt. For a finished run, any kept
        leftovers are stopped, and the same request is started as a new run. A stack's service is
        started from its file as that is now, and gets a new run if anything has changed.

        Args:
            grace_s: How long this call waits for the next attempt to start. The restart goes on
                after that.

        Returns:
            The same run, or else the new one.

        Raises:
            ConflictError: It is a task, which `Batch.retry` runs again. Or it would run with
                other values: a finished run had `env` or `input`, which are not stored, or a
                variable or an `env_file` that it uses has changed. Or it is a stack's service
                whose dependencies do not hold.

        Example:
            >>> with sup.start(["sleep", "60"]) as run:
            ...     again = run.restart()
            ...     status = again.status()
            >>> again == run, status.attempt
            (True, 2)
        """
        return Run(
            self._client, run_blocking(restart_run(self._client, self._ref, {"grace_s": grace_s}))
        )

    def output(
        self,
        stream: Literal["stdout", "stderr"] = "stdout",
        partial: bool = False,
        *,
        offset: int = 0,
    ) -> bytes:
        r"""Reads the exact bytes that the run has printed so far.

        Args:
            stream: Which of the two streams to read.
            partial: If some bytes are not stored, return the rest in place of raising an error.
            offset: How many bytes to skip at the start.

        Returns:
            The bytes from `offset` on.

        Raises:
            OutputGapError: Some of the bytes are not stored, because of `max_output_bytes`,
                pruning or a full disk.

        Example:
            >>> run = sup.start("echo result; echo warning >&2", shell=True)
            >>> status = run.wait()
            >>> run.output(), run.output("stderr")
            (b'result\n', b'warning\n')
        """
        return run_blocking(
            exact_output(self._client, self._ref, stream, partial=partial, offset=offset)
        )

    def chunks(
        self, stream: Literal["stdout", "stderr"] = "stdout", *, offset: int = 0
    ) -> Iterator[bytes]:
        r"""Follows the run's output as exact bytes, until the run has finished.

        A slow reader does not slow the program. Leaving the loop leaves the run alone.

        Args:
            stream: Which of the two streams to follow.
            offset: How many bytes to skip at the start, such as those that were read before.

        Yields:
            The bytes as they come, in pieces of any size.

        Raises:
            OutputGapError: The next bytes are not stored, as when the reader has fallen far
                behind. It is also raised when a task begins another attempt.

        Example:
            >>> run = sup.start(["seq", "3"])
            >>> b"".join([chunk for chunk in run.chunks(offset=2)])
            b'2\n3\n'
        """
        follower = Follower(self._client, self._ref, stream, offset)
        while chunk := run_blocking(follower.next_chunk()):
            yield chunk

    def lines(
        self, stream: Literal["stdout", "stderr"] = "stdout", *, offset: int = 0
    ) -> Iterator[str]:
        """Follows the run's output as lines of text, until the run has finished.

        A slow reader does not slow the program. Leaving the loop leaves the run alone. Bytes that
        are not UTF-8 become U+FFFD, with a `UnicodeWarning`.

        Args:
            stream: Which of the two streams to follow.
            offset: How many bytes to skip at the start.

        Yields:
            Each line with its newline, as from a file. The last line may have none.

        Raises:
            OutputGapError: The next bytes are not stored, as for `Run.chunks`.

        Example:
            >>> run = sup.start("echo compiling; echo linking", shell=True)
            >>> for line in run.lines():
            ...     print(line, end="")
            compiling
            linking
        """
        follower = Follower(self._client, self._ref, stream, offset)
        while lines := run_blocking(follower.next_lines()):
            yield from lines

    def read(self, cursor: str | None = None, **reading: Unpack[Reading]) -> Output:
        """Reads the run's output as text of a bounded size, for a person or a model.

        Escape codes are removed, and a progress bar shows as its last frame. By default, output
        that is too long keeps its head and its tail. The call does not wait.

        Args:
            cursor: From an earlier result, to read only what came after it.
            **reading: Which view to show, a regex that picks out lines, and the size in bytes.

        Returns:
            The text of both streams, how much was left out, and a cursor for the next call.

        Raises:
            InvalidArgumentError: `grep` is not a valid regex, or the view is "screen" and the run
                has no terminal.

        Example:
            >>> run = sup.start("seq 9000; echo 'error: no disk'; seq 9000", shell=True)
            >>> status = run.wait()
            >>> output = run.read(grep="error")
            >>> output.matches, "9001:error: no disk" in output.stdout
            (1, True)
        """
        return run_blocking(read_output(self._client, self._ref, {"cursor": cursor, **reading}))

    def poll(self, cursor: str | None = None, **polling: Unpack[Polling]) -> Output:
        r"""Waits as `Run.wait` does, and then reads as `Run.read` does.

        Args:
            cursor: From an earlier result, to wait for and read only what came after it.
            **polling: The keywords of both methods. `wait_s` is 0 by default, so give it with any
                condition.

        Returns:
            The output, with `woke_on` saying what ended the wait.

        Example:
            >>> with sup.start("echo listening; sleep 60", shell=True) as run:
            ...     first = run.poll(wait_s=10, until_output="listening\n")
            ...     second = run.poll(first.cursor)
            >>> first.stdout, second.stdout
            ('listening\n', '')
        """
        return run_blocking(poll_output(self._client, self._ref, {"cursor": cursor, **polling}))

    def send(
        self,
        text: str | bytes | None = None,
        *,
        keys: Sequence[str] | None = None,
        eof: bool = False,
        signal: str | None = None,
        **polling: Unpack[Polling],
    ) -> Output:
        r"""Sends input to the program, and returns the output that follows it.

        It sends `text`, `keys`, `eof` and `signal` in that order. All except `signal` need a run
        that was started with `stdin="pipe"` or `stdin="pty"`. Given no wait, the call waits up to
        2 s for an answer and a pause in it. A terminal's echo is not taken for the answer.

        Args:
            text: Sent as it is. End it with a newline to submit a line.
            keys: Names of keys, such as "enter", "tab", "up", "ctrl-c" and "f1".
            eof: Send end of file.
            signal: A signal for the program's process group, such as "SIGINT".
            **polling: How to wait for the answer and read it, as for `Run.poll`. With a condition
                and no `wait_s`, the wait has no limit.

        Returns:
            The output since the input. Anything printed between this supervisor's last read and
            the input is counted in `omitted_bytes`.

        Raises:
            InvalidArgumentError: There is nothing to send, or the run's input is closed.
            ConflictError: The run is queued or has finished.

        Example:
            >>> with sup.start(["sh"], stdin="pipe") as shell:
            ...     answer = shell.send("expr 6 + 7\n", until_output="\n", wait_s=10)
            >>> answer.stdout
            '13\n'
        """
        given: shapes.Send = {"text": text, "keys": keys, "eof": eof, "signal": signal, **polling}
        return run_blocking(send_input(self._client, self._ref, given))

    def signal(self, signal: str, *, pid: int | None = None) -> None:
        """Sends a signal, and does not wait for its effect. To end a run, use `Run.stop`.

        Args:
            signal: Its name, such as "SIGHUP".
            pid: One process of the tree, from `Run.processes`. By default the signal goes to the
                program's process group.

        Raises:
            NotFoundError: The tree has no process `pid`.
            ConflictError: The run is queued or has finished.

        Example:
            >>> run = sup.start(["sleep", "60"])
            >>> run.signal("SIGUSR1")
            >>> status = run.wait()
            >>> print(status.outcome, status.signal)
            killed SIGUSR1
        """
        run_blocking(deliver(self._client, self._ref, {"signal": signal}, pid=pid))

    def resize(self, rows: int, cols: int) -> None:
        """Changes the size of the run's terminal.

        Args:
            rows: The height, in lines.
            cols: The width, in characters.

        Raises:
            InvalidArgumentError: The run was not started with `stdin="pty"`.
            ConflictError: The run is queued or has finished.

        Example:
            >>> run = sup.start("read; stty size", shell=True, stdin="pty")
            >>> run.resize(40, 120)
            >>> answer = run.send(keys=["enter"], wait_s=10)
            >>> answer.stdout.split()
            ['40', '120']
        """
        run_blocking(deliver(self._client, self._ref, {}, size=(rows, cols)))

    def set_priority(self, priority: int) -> None:
        """Changes the priority of a task that is still queued in its batch.

        Args:
            priority: Of the tasks that could start, the one with the highest goes first. A task
                has 0 by default.

        Raises:
            InvalidArgumentError: This is a single run, and not a task.
            ConflictError: The task has left the queue.

        Example:
            >>> tasks = [["cat"], ["true"], ["true"]]
            >>> batch = sup.start_batch(tasks, concurrency=1, stdin="pipe")
            >>> first, last = batch.task(0), batch.task(2)
            >>> status = first.wait(until_ready=True)
            >>> last.set_priority(10)
            >>> stop = first.stop()
            >>> [task.index for task in batch.as_completed()]
            [0, 2, 1]
        """
        run_blocking(tune(self._client, self._ref, {"priority": priority}))

    def processes(self) -> list[Process]:
        """Lists the live processes of the run's tree.

        Returns:
            One entry for each. There are none if the run is queued or has finished.

        Example:
            >>> with sup.start(["sleep", "60"]) as run:
            ...     [process.command for process in run.processes()]
            ['sleep 60']
        """
        return run_blocking(list_processes(self._client, self._ref))


class Batch(Handle):
    r"""Many tasks that run side by side. `Supervisor.start_batch` returns one.

    It holds only an id, so any number of them may stand for one batch, in any process. Once the
    batch has been pruned, its methods raise `NotFoundError`.

    Leaving its `with` block stops the batch and any leftovers that it kept, and waits
    until all of them are gone. So an error or a Ctrl-C inside the block leaves no task running.

    Attributes:
        id: The batch's id.

    Example:
        >>> tasks = [["expr", "2", "*", word] for word in ("3", "4")]
        >>> with sup.start_batch(tasks) as batch:
        ...     status = batch.wait()
        >>> for task in batch.results():
        ...     run = batch.task(task.name)
        ...     print(task.exit_code, run.output())
        0 b'6\n'
        0 b'8\n'
    """

    @cached_property
    def _taken(self) -> Taken:
        return Taken()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        run_blocking(end(self._client, self._ref))
        # After an error, the task that was in hand may not have been dealt with.
        if exception[0] is None and self._taken.due is not None:
            run_blocking(self._taken.forget(self._client, self._ref))

    def status(self) -> BatchStatus:
        """Reads the batch's status, without waiting.

        Returns:
            Its state and the counts of its tasks at this moment.

        Example:
            >>> batch = sup.start_batch([["sleep", "60"]] * 3)
            >>> status = batch.status()
            >>> print(status.state, status.total)
            running 3
            >>> stop = batch.stop()
        """
        return expect(BatchStatus, run_blocking(status_of(self._client, self._ref)))

    def wait(self, wait_s: float | None = None) -> BatchStatus:
        """Waits until the batch finishes or the time is up.

        Running out of time raises nothing. Giving up the wait leaves the batch alone. An open
        batch does not finish until it is closed or stopped.

        Args:
            wait_s: The longest to wait. None is no limit.

        Returns:
            The status when the wait ended.

        Example:
            >>> batch = sup.start_batch([["true"], ["false"]])
            >>> status = batch.wait()
            >>> print(status.outcome, status.succeeded, status.failed)
            failed 1 1
        """
        return expect(
            BatchStatus, run_blocking(wait_for(self._client, self._ref, {"wait_s": wait_s}))
        )

    def results(self, filter: str | None = None) -> Iterator[Status]:
        """Goes through the tasks in input order, without waiting for any.

        The statuses are read a page at a time, so a large batch takes little memory.

        Args:
            filter: Only the tasks under this count of `BatchStatus`, such as "failed".

        Yields:
            The present status of each task.

        Raises:
            InvalidArgumentError: `filter` is not the name of a count.

        Example:
            >>> batch = sup.start_batch([["true"], ["sh", "-c", "exit 3"]])
            >>> status = batch.wait()
            >>> [(task.index, task.exit_code) for task in batch.results("failed")]
            [(1, 3)]
        """
        start, more = 0, True
        while more:
            page = run_blocking(
                page_of_tasks(
                    self._client, self._ref, start=start, tallies=[filter] if filter else ()
                )
            )
            yield from page.tasks
            start, more = page.next, page.more

    @overload
    def as_completed(
        self, timeout_s: float | None = None, *, output: Literal[True], forget: bool = False
    ) -> Iterator[Completed]: ...

    @overload
    def as_completed(
        self, timeout_s: float | None = None, *, output: bool = False, forget: bool = False
    ) -> Iterator[Status]: ...

    def as_completed(
        self, timeout_s: float | None = None, *, output: bool = False, forget: bool = False
    ) -> Iterator[Status]:
        r"""Goes through the tasks as they finish, until the batch has finished.

        Tasks that finished before the call come first. Leaving the loop leaves the batch alone.

        Args:
            timeout_s: The longest that the whole loop waits for the batch. None is no limit.
            output: Give each task as a `Completed`, which has its `stdout` and `stderr`.
            forget: Once the loop has moved on from a task, remove its output, `env`, `input` and
                `files` from the disk. Its status stays. A loop with `forget` passes over the
                tasks that an earlier one has given.

        Yields:
            The final status of each task, once.

        Raises:
            TimeoutError: The batch has not finished within `timeout_s`. The tasks that had
                finished by then are given first. The batch goes on.
            UnsupportedError: `forget` was asked of Ray, or of a filesystem that cannot free part
                of a file.

        Example:
            >>> ship = {"name": "ship", "command": "echo shipped", "depends_on": ["build"]}
            >>> batch = sup.start_batch([ship, {"name": "build", "command": "echo built"}])
            >>> for task in batch.as_completed(60, output=True):
            ...     print(task.name, task.success, task.stdout)
            build True b'built\n'
            ship True b'shipped\n'
        """
        taken = self._taken if forget else None
        tasks = Completions(self._client, self._ref, timeout_s, output=output, taken=taken)
        while (task := run_blocking(tasks.next())) is not None:
            yield task

    def task(self, name: str | int) -> Run:
        r"""Finds one task, to read, wait for or stop as a run.

        Args:
            name: The task's name. A task that was given none is named by its index, from 0.

        Returns:
            The task.

        Raises:
            NotFoundError: The batch has no such task.

        Example:
            >>> batch = sup.start_batch([{"name": "greet", "command": "echo hello"}])
            >>> status = batch.wait()
            >>> task = batch.task("greet")
            >>> task.output()
            b'hello\n'
        """
        status = run_blocking(status_of(self._client, self._ref._replace(id=f"{self.id}/{name}")))
        return Run(self._client, status)

    def stop(
        self,
        grace_s: float = DEFAULT_GRACE_S,
        *,
        kill_after_s: float | None = None,
        signal: str | int | None = None,
        idempotency_key: str | None = None,
    ) -> StopResult[BatchStatus]:
        """Ends all running tasks together, and any leftovers that the batch has kept.

        Queued tasks never start, and the results of finished tasks stay. It is no error to stop a
        batch that has finished. If `Supervisor.get_batch` found the batch by its name, the stop
        also ends the leftovers of earlier work with that name.

        Args:
            grace_s: How long this call waits for the end. The stop goes on after that.
            kill_after_s: The time until KILL, in place of each task's own. 0 kills at once.
            signal: The first signal, in place of each task's `stop_signal`.
            idempotency_key: A repeat of the call with this key acts only once.

        Returns:
            The batch's `status`, and in `acknowledged` whether it ended within `grace_s`.

        Example:
            >>> batch = sup.start_batch([["sleep", "60"]] * 3, concurrency=1)
            >>> stop = batch.stop()
            >>> stop.acknowledged, stop.status.stopped
            (True, 3)
        """
        given: shapes.Stop = {
            "grace_s": grace_s,
            "kill_after_s": kill_after_s,
            "signal": signal,
            "idempotency_key": idempotency_key,
        }
        return run_blocking(stop_as_named(self._client, self._ref, self._found_as, given))

    def retry(
        self, *, idempotency_key: str | None = None, **fields: Unpack[RetryFields]
    ) -> BatchStatus:
        """Reopens a finished batch under the same id, to run again what did not succeed.

        The call does not wait for the tasks. They inherit this process's environment, and any
        `env_file` is read again.

        Args:
            idempotency_key: A repeat of the call with this key acts only once.
            **fields: `tasks` names the only tasks to run again, and `accept_env` the inherited
                variables that may have changed. `open` makes the batch wait for more tasks. The
                others replace the batch's settings, for later retries too.

        Returns:
            The status of the reopened batch.

        Raises:
            ConflictError: The batch has not finished. Or its commands name an inherited variable
                that has changed, and is not in `accept_env`.

        Example:
            >>> batch = sup.start_batch([["true"], ["cat", "data"]])
            >>> first = batch.wait()
            >>> done = sup.run(["touch", "data"])
            >>> status = batch.retry()
            >>> second = batch.wait()
            >>> first.succeeded, second.succeeded
            (1, 2)
        """
        given: shapes.Retry = {"idempotency_key": idempotency_key, "lifetime": None, **fields}
        return run_blocking(retry_batch(self._client, self._ref, given))

    def add(
        self, tasks: Iterable[Task], *, close: bool = False, idempotency_key: str | None = None
    ) -> list[Run]:
        r"""Adds tasks to a batch that is open or still running. It adds all of them or none.

        Once the call has returned, no crash loses the tasks. If it is interrupted, repeat it with
        the same `idempotency_key`.

        Args:
            tasks: As for `Supervisor.start_batch`. They may depend on earlier tasks.
            close: Also close the batch, as `Batch.close` does.
            idempotency_key: A repeat of the call with this key adds nothing.

        Returns:
            The new tasks, in the order given.

        Raises:
            InvalidArgumentError: A task is bad, or its name is taken.
            ConflictError: The batch has finished, was stopped, or has reached `max_failures` or
                `max_successes`.

        Example:
            >>> batch = sup.start_batch([], open=True)
            >>> tasks = batch.add([["echo", "late"]], close=True)
            >>> status = batch.wait()
            >>> tasks[0].output()
            b'late\n'
        """
        given: shapes.Add = {"close": close, "idempotency_key": idempotency_key}
        added = run_blocking(add(self._client, self._ref, tasks, given))
        return [Run(self._client, ref) for ref in added.refs()]

    def close(self) -> BatchStatus:
        """Lets an open batch finish once its tasks have. The call does not wait for that.

        Returns:
            The status after the change.

        Example:
            >>> batch = sup.start_batch([["true"]], open=True)
            >>> status = batch.close()
            >>> status = batch.wait()
            >>> print(status.outcome)
            completed
        """
        return run_blocking(tune(self._client, self._ref, {"close": True}))

    def set_concurrency(self, concurrency: int) -> BatchStatus:
        """Changes how many tasks run at once. It ends no task that is running.

        Args:
            concurrency: The new number. 0 pauses the batch.

        Returns:
            The status after the change.

        Raises:
            ConflictError: The batch has finished.

        Example:
            >>> batch = sup.start_batch([], open=True)
            >>> status = batch.set_concurrency(0)
            >>> tasks = batch.add([["true"], ["true"]], close=True)
            >>> paused = batch.status()
            >>> status = batch.set_concurrency(2)
            >>> status = batch.wait()
            >>> paused.queued, status.succeeded
            (2, 2)
        """
        return run_blocking(tune(self._client, self._ref, {"concurrency": concurrency}))


class Stack(StackHandle[Run]):
    r"""A project's services. `Supervisor.up` returns one.

    Leaving its `with` block takes down the services that were not up before.

    Attributes:
        services: The `Run` of each service by its name, each after those that it depends on.
        workspace: The name of the project's own workspace.
        ready: False if `wait_s` ran out before all the services were ready.
        file: The path of the stack file.
        replaced: For each service that was up and was given a new run, the reason.
        warnings: What was passed over in the files, and what was left running as it was.

    Example:
        >>> import pathlib
        >>> _ = pathlib.Path("Procfile").write_text("worker: echo working; sleep 60\n")
        >>> with sup.up() as stack:
        ...     worker = stack.services["worker"]
        ...     output = worker.poll(wait_s=10, until_output="\n")
        >>> output.stdout
        'working\n'
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        run_blocking(self._leave())

    def env(self, service: str | None = None) -> dict[str, str]:
        r"""Gives the variables that the stack lays over the inherited ones.

        Args:
            service: The service whose own variables are wanted too, such as its `PORT`.

        Returns:
            The variables of the env files and of `[defaults]`, and each `NAME_PORT`.

        Example:
            >>> import pathlib
            >>> _ = pathlib.Path("Procfile").write_text("web: sleep 60\n")
            >>> with sup.up() as stack:
            ...     port = stack.services["web"].status().port
            ...     variables = stack.env()
            >>> variables["WEB_PORT"] == str(port)
            True
        """
        return run_blocking(self._env(service))

    def down(self, services: Sequence[str] | None = None) -> dict[str, Status]:
        r"""Stops the project's services, each after those that depend on it.

        Args:
            services: The names of the only services to stop, with those that depend on them.

        Returns:
            The last status of each service that was unfinished, by its name.

        Example:
            >>> import pathlib
            >>> _ = pathlib.Path("Procfile").write_text("worker: sleep 60\n")
            >>> stack = sup.up()
            >>> statuses = stack.down()
            >>> print(statuses["worker"].outcome)
            stopped
        """
        return run_blocking(self._down(services))


class Supervisor(Holder):
    """Starts runs, batches and stacks, and finds those that any process has started.

    A supervisor is only a client: the work goes on without it. It may be shared between threads,
    and it survives `os.fork()`. Leaving its `with` block closes it, which stops no work.

    Args:
        home: The state directory. The default is `$RUNWARD_HOME`, or else
            `~/.local/state/runward`.
        workspace: The namespace of its names, keys, lists and running limit. An id is found from
            any workspace.

    Example:
        >>> with runward.Supervisor() as first:
        ...     run = first.start(["sleep", "60"], name="nap")
        >>> with runward.Supervisor() as second:
        ...     run = second.get("nap")
        ...     stop = run.stop()
        >>> print(stop.status.outcome)
        stopped
    """

    def __init__(
        self, home: str | os.PathLike[str] | None = None, workspace: str = "default"
    ) -> None:
        self._client = Client(home, workspace)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Lets go of idle runners and of connections to other targets. It stops no work.

        Example:
            >>> other = runward.Supervisor()
            >>> run = other.start("sleep 0.1; echo done", shell=True, name="job")
            >>> other.close()
            >>> run = sup.get("job")
            >>> status = run.wait()
            >>> status.success
            True
        """
        self._client.close()

    def start(
        self, args: Args | None = None, /, *, shell: bool = False, **fields: Unpack[RunFields]
    ) -> Run:
        """Starts a program, and returns once it has started, is queued or has failed to execute.

        By default the run outlives this process. A program that cannot be executed raises
        nothing: its run finishes with the outcome `exec_failed`.

        Args:
            args: A program and its arguments as a list, or with `shell` one line for bash. Leave
                it out to give the field `argv` or `command` instead.
            shell: True if `args` is a line for the shell.
            **fields: The fields of the run, which docs/reference/fields.md describes.

        Returns:
            The run. If its `name` or `idempotency_key` stands for an existing run of the same
            request, nothing is started and that run is returned.

        Raises:
            InvalidArgumentError: A field is unknown or has a bad value.
            ConflictError: The `name` or `idempotency_key` is in use for another request, or
                something else holds the `port`.
            UnsupportedError: The target cannot enforce one of the fields.

        Example:
            >>> run = sup.start(["sleep", "60"], name="nap", timeout_s=0.1)
            >>> status = run.wait()
            >>> print(status.name, status.outcome)
            nap timeout
        """
        return Run(
            self._client, run_blocking(launch(self._client, with_program(args, shell, fields)))
        )

    def run(
        self,
        args: Args | None = None,
        /,
        *,
        shell: bool = False,
        check: bool = False,
        **fields: Unpack[RunFields],
    ) -> Completed:
        """Runs a program to its end, and returns its status with its output.

        If the call is interrupted or cancelled, the run is stopped. By default it is also stopped
        if this process dies. What the program leaves running when it exits is kept as a run of
        its own, which outlives this process unless you pass `lifetime="owner"`.

        Args:
            args: A program and its arguments as a list, or with `shell` one line for bash.
            shell: True if `args` is a line for the shell.
            check: Raise an error if the run does not succeed.
            **fields: The fields of the run, as for `Supervisor.start`.

        Returns:
            The final status, with `stdout` and `stderr` as exact bytes.

        Raises:
            RunFailedError: `check` is true, and the run did not succeed. The error shows the end
                of stderr.
            Error: The run could not be started, for any reason that `Supervisor.start` gives.

        Example:
            >>> done = sup.run(["tr", "a-z", "A-Z"], input="hello", check=True)
            >>> done.exit_code, done.stdout
            (0, b'HELLO')
        """
        return run_blocking(
            run_to_end(self._client, with_program(args, shell, fields), check=check)
        )

    def up(
        self,
        path: str | os.PathLike[str] = ".",
        services: Sequence[str] | None = None,
        wait_s: float | None = None,
        *,
        file: str | os.PathLike[str] | None = None,
    ) -> Stack:
        r"""Starts a project's services, and returns once all of them are ready.

        A service that is already running unchanged is left alone. If the call is interrupted or
        cancelled, the services go on starting.

        Args:
            path: A directory of the project. The nearest `runward.toml`, `Procfile.dev` or
                `Procfile` at or above it describes the services.
            services: The names of the only services to start, with those that they depend on.
            wait_s: The longest to wait for readiness. None is no limit.
            file: Another stack file, by its path from `path`.

        Returns:
            The stack. Its `ready` is false if `wait_s` ran out first.

        Raises:
            NotFoundError: The project has no such file.
            InvalidArgumentError: The file has a mistake. The error names its line.
            RunFailedError: A service failed. What this call started has been stopped.

        Example:
            >>> import pathlib
            >>> _ = pathlib.Path("Procfile").write_text("web: sleep 60\nworker: sleep 60\n")
            >>> with sup.up(services=["worker"]) as stack:
            ...     print(stack.ready, list(stack.services))
            True ['worker']
        """
        return run_blocking(bring_up(Stack, Run, self._client, path, services, wait_s, file))

    def start_batch(self, tasks: Iterable[Task], **fields: Unpack[BatchFields]) -> Batch:
        """Starts many commands side by side, and returns without waiting for them.

        The whole plan is checked before any task starts. By default the batch outlives this
        process.

        Args:
            tasks: Each is a program and its arguments as a list, or a mapping of a task's fields.
            **fields: The options of the batch, such as `concurrency` and `retries`, and run
                fields that are defaults for every task. See docs/reference/fields.md.

        Returns:
            The batch. If its `name` or `idempotency_key` stands for an existing batch of the same
            request, nothing is started and that batch is returned.

        Raises:
            InvalidArgumentError: A field is bad, two tasks have one name, or a dependency is
                unknown or circular.
            LimitExceededError: There are more than 1,000,000 tasks.
            ConflictError: The `name` or `idempotency_key` is in use for another request.
            UnsupportedError: The target cannot enforce one of the fields.

        Example:
            >>> build = {"name": "build", "command": "exit 1"}
            >>> ship = {"command": "echo shipped", "depends_on": ["build"]}
            >>> batch = sup.start_batch([build, ship, ["echo", "unrelated"]], concurrency=2)
            >>> status = batch.wait()
            >>> status.succeeded, status.failed, status.skipped
            (1, 1, 1)
        """
        return Batch(self._client, run_blocking(start_batch(self._client, tasks, fields)))

    def get(self, run_id: str, *, workspace: str | None = None, target: str | None = None) -> Run:
        r"""Finds a run or a task, whichever process started it.

        Args:
            run_id: A run's id or name, or `BATCH/TASK`. A name means the workspace's newest run
                of that name.
            workspace: Look only in this workspace.
            target: The target that it runs on.

        Returns:
            The run, which may have finished.

        Raises:
            NotFoundError: There is no such run, or it has been pruned.
            InvalidArgumentError: The id is that of a batch.

        Example:
            >>> done = sup.run(["echo", "hello"], name="greeting")
            >>> run = sup.get("greeting")
            >>> run.output()
            b'hello\n'
        """
        status = run_blocking(status_of(self._client.within(workspace), Ref(run_id, target)))
        return Run(self._client, expect(Status, status), run_id)

    def get_batch(
        self, batch_id: str, *, workspace: str | None = None, target: str | None = None
    ) -> Batch:
        """Finds a batch, whichever process started it.

        Args:
            batch_id: The batch's id or name.
            workspace: Look only in this workspace.
            target: The target that it runs on.

        Returns:
            The batch, which may have finished.

        Raises:
            NotFoundError: There is no such batch, or it has been pruned.
            InvalidArgumentError: The id is that of a run.

        Example:
            >>> started = sup.start_batch([["true"]], name="checks")
            >>> batch = sup.get_batch("checks")
            >>> status = batch.wait()
            >>> print(status.outcome)
            completed
        """
        status = run_blocking(status_of(self._client.within(workspace), Ref(batch_id, target)))
        return Batch(self._client, expect(BatchStatus, status), batch_id)

    def list(
        self,
        state: str | None = None,
        limit: int | None = None,
        *,
        workspace: str | None = None,
        target: str | None = None,
        details: bool = False,
    ) -> builtins.list[Status]:
        """Lists the runs of a workspace. Batches and their tasks are not among them.

        Args:
            state: Only the runs in this `State`, or "unfinished" for all that have not finished.
            limit: The most to return. With None, the list has the newest 50 and every run that
                is unfinished.
            workspace: The workspace to list, in place of this supervisor's.
            target: The target to ask. The default is this machine.
            details: Add the fields that `Run.status` adds with `details`, at the cost of one scan
                of the process table for the whole list.

        Returns:
            Their statuses, newest first.

        Example:
            >>> for name in ("first", "second"):
            ...     done = sup.run(["true"], name=name)
            >>> [status.name for status in sup.list("finished")]
            ['second', 'first']
        """
        client = self._client.within(workspace)
        runs = run_blocking(list_newest(client, Status, target, state, limit))
        return run_blocking(with_details(client, runs, finished_too=True)) if details else runs

    def list_batches(
        self,
        state: str | None = None,
        limit: int | None = None,
        *,
        workspace: str | None = None,
        target: str | None = None,
    ) -> builtins.list[BatchStatus]:
        """Lists the batches of a workspace.

        Args:
            state: Only the batches in this `State`, or "unfinished" for all that have not
                finished.
            limit: The most to return. With None, the list has the newest 50 and every batch that
                is unfinished.
            workspace: The workspace to list, in place of this supervisor's.
            target: The target to ask. The default is this machine.

        Returns:
            Their statuses, newest first.

        Example:
            >>> batch = sup.start_batch([["true"], ["true"]], name="checks")
            >>> status = batch.wait()
            >>> [(status.name, status.total) for status in sup.list_batches()]
            [('checks', 2)]
        """
        client = self._client.within(workspace)
        return run_blocking(list_newest(client, BatchStatus, target, state, limit))

    def wait(
        self,
        work: Iterable[Handle | str],
        mode: Literal["all", "any"] = "all",
        wait_s: float | None = None,
    ) -> builtins.list[Status | BatchStatus]:
        """Waits for several runs and batches at once. Giving up the wait leaves them alone.

        Args:
            work: Runs and batches, or their ids or names.
            mode: Wait until "all" of them have finished, or until "any" has.
            wait_s: The longest to wait. None is no limit.

        Returns:
            The status of each, in the order given, whether or not it has finished.

        Raises:
            NotFoundError: An id or a name is unknown.

        Example:
            >>> with sup.start(["sleep", "60"]) as slow:
            ...     quick = sup.start(["true"])
            ...     for status in sup.wait([slow, quick], "any"):
            ...         print(status.state)
            running
            finished
        """
        return run_blocking(wait_many(self._client, refs_of(work), mode=mode, wait_s=wait_s))

    def max_running(self, *, workspace: str | None = None, target: str | None = None) -> int | None:
        """Reads the running limit that `Supervisor.set_max_running` stored.

        Args:
            workspace: The workspace to ask about, in place of this supervisor's.
            target: The target to ask. The default is this machine.

        Returns:
            How many runs and tasks may run at once, or None if there is no limit.

        Example:
            >>> sup.set_max_running(2)
            >>> sup.max_running()
            2
        """
        return run_blocking(running_limit(self._client.within(workspace), target))

    def set_max_running(
        self, limit: int | None, *, workspace: str | None = None, target: str | None = None
    ) -> None:
        """Limits how many runs and tasks of a workspace run at once.

        The limit is stored, so it holds for every process that starts work there. Work beyond it
        is `queued`, and starts in order with no client alive.

        Args:
            limit: At least 1, or None to lift the limit.
            workspace: The workspace to limit, in place of this supervisor's.
            target: The target to limit. The default is this machine.

        Example:
            >>> sup.set_max_running(1)
            >>> with sup.start(["sleep", "60"]), sup.start(["true"]) as second:
            ...     status = second.status()
            >>> print(status.state)
            queued
        """
        run_blocking(set_running_limit(self._client.within(workspace), limit, target))

    def targets(self) -> builtins.list[TargetInfo]:
        """Asks every allowed target, at the same time, what it is and what it can do.

        Returns:
            One entry for each target. A target that does not answer raises nothing: its entry
            says why.

        Example:
            >>> [(target.name, target.reachable) for target in sup.targets()]
            [('local', True)]
        """
        return run_blocking(describe_targets(self._client))

    def prune(
        self,
        *,
        older_than_s: float | None = None,
        max_bytes: int | None = None,
        keep_status_s: float | None = None,
        dry_run: bool = False,
    ) -> Pruned:
        """Removes old finished work and unused sessions from this machine's state directory.

        runward also does this by itself, in the background. Unfinished work is never removed.

        Args:
            older_than_s: Remove what is this old. The default is 14 days.
            max_bytes: Then shrink the directory to this size, taking output first and the oldest
                first. The default is 5 GiB.
            keep_status_s: Keep statuses, keys and sessions this long in any case. `max_bytes`
                takes no younger output either, unless the disk is nearly full. The default is a
                day.
            dry_run: Remove nothing, and only count.

        Returns:
            What was removed, or with `dry_run` what would be.

        Example:
            >>> done = sup.run(["echo", "hello"])
            >>> pruned = sup.prune(dry_run=True)
            >>> pruned.removed  # the run is too young
            0
        """
        given: shapes.Prune = {
            "older_than_s": older_than_s,
            "max_bytes": max_bytes,
            "keep_status_s": keep_status_s,
            "dry_run": dry_run,
        }
        return run_blocking(prune_store(self._client, given))
