"""The standard `Popen`, with a run in place of the child process.

Pipes, text and `communicate` are inherited. What is replaced is what would touch a child: the
start, the waits and the signals.
"""

import contextlib
import os
import signal
import subprocess as standard
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, AnyStr

from runward._base.errors import ConflictError, Error, NotFoundError
from runward._base.ops import Op, deadline_after, has_passed, run_blocking
from runward._base.signals import number_of
from runward._client.listing import list_processes
from runward._client.routing import Ref, expect
from runward._client.sending import deliver
from runward._client.stopping import end, stop_work
from runward._client.waiting import status_of, wait_for
from runward._model import fields, operations, requests
from runward._model.results import Outcome, State, Status
from runward.subprocess import _launch

if TYPE_CHECKING:
    from runward._model import shapes, wire

_KILL: "shapes.Stop" = {"kill_after_s": 0}
#: `terminate` gives the program as long as it likes.
_TERMINATE: "shapes.Stop" = {"grace_s": 0, "kill_after_s": 1e9}
#: Nothing announces that a terminated program has gone while the rest of its tree has not.
_LOOK_AGAIN_S = 0.5
_MAX_DEADLINE_LAG_S = 2.0


class Popen(standard.Popen[AnyStr]):
    """The standard `Popen`, except that `terminate` and `kill` reach the whole tree.

    The program is not a child of this process, and has a session of its own. It is stopped when
    this process ends, unless you pass `start_new_session=True` or `lifetime="detached"`.

    Args:
        *arguments: The standard ones.
        **options: The standard ones, and these fields of a run: `lifetime`, `leftovers`,
            `max_output_bytes`, `max_memory_mb`, `max_cpu_s`, `max_processes`, `max_file_mb`,
            `no_network`, `allow_ports`, `sandbox`, `writable`, `readable`, `hidden`, `pass_env` and
            `allow_hosts`.

    Attributes:
        run_id: The run's id, which `Supervisor.get` takes.

    Raises:
        OSError: The program could not be executed.
        UnsupportedError: An option cannot be honoured. These are `user`, `group`, `extra_groups`,
            `umask`, `restore_signals=False`, a `process_group` to join, and any `preexec_fn`
            except `os.setsid` and `os.setpgrp`.

    Example:
        >>> from runward import subprocess
        >>> with subprocess.Popen("sleep 60 & sleep 60", shell=True) as process:
        ...     process.kill()
        >>> process.returncode, sup.get(process.run_id).status().tree_clean
        (-9, True)
    """

    run_id: str
    _status: Status | None = None
    _last_interrupt: BaseException | None = None

    if TYPE_CHECKING:

        def _close_pipe_fds(self, *descriptors: int) -> None: ...

    def __init__(self, *arguments: Any, **options: Any) -> None:
        #: How `terminate` or `kill` asked for it to be stopped.
        self._stop: shapes.Stop | None = None
        given = {name: options.pop(name) for name in _launch.FIELDS.keys() & options}
        self._fields: dict[str, object] = fields.check_all(_launch.FIELDS, given)
        super().__init__(*arguments, **options)

    def _execute_child(self, *given: Any) -> None:
        self._arguments = arguments = _launch.Arguments(*given)
        self._client = _launch.client()
        self._has_own_session = arguments.wants_own_session
        self.run_id = requests.new_id("r")
        self._ref = Ref(self.run_id, "local")

        try:
            run_blocking(self._start(arguments))
            self._confirm_start()
        except (KeyboardInterrupt, SystemExit):
            with contextlib.suppress(Error):
                run_blocking(end(self._client, self._ref, _KILL))
            raise
        self._close_pipe_fds(*arguments.pipe_ends)

    def _start(self, arguments: _launch.Arguments) -> Op[None]:
        spec = self._amend(arguments.spec(self._fields))
        with contextlib.ExitStack() as opened:
            streams = [arguments.their_stdin, arguments.their_stdout, arguments.their_stderr]
            for number in range(3):
                if streams[number] == -1 and _launch.is_inherited(number):
                    streams[number] = number
                elif streams[number] == -1:
                    streams[number] = opened.enter_context(open(os.devnull, "r+b")).fileno()

            foreground = streams + arguments.further_descriptors()
            request: wire.Start = {"id": self.run_id, "spec": spec, "foreground": foreground}
            request["id_only"] = True
            local = self._client.registry.local
            yield from self._client.dispatch(local, operations.START, request)

    def _confirm_start(self) -> None:
        status = expect(Status, run_blocking(status_of(self._client, self._ref)))
        while status.state is State.QUEUED:
            # A queued run is not being quiet, so this wakes at its first pause.
            given: shapes.Waiting = {"wait_s": _LOOK_AGAIN_S, "until_quiet_s": 0.001}
            status = expect(Status, run_blocking(wait_for(self._client, self._ref, given)))

        if status.outcome is Outcome.EXEC_FAILED:
            raise self._arguments.error_for(status)
        if status.pid is None:
            raise standard.SubprocessError(f"{self.run_id} {status.describe_ending()} unstarted")

        self.pid = status.pid

    def _amend(self, spec: Any) -> Any:
        return spec

    def _internal_poll(self, _deadstate: int | None = None) -> int | None:
        if self.returncode is None:
            run_blocking(self._await_end(0))
        code: int | None = self.returncode
        return code

    def _wait(self, timeout: float | None) -> int:
        deadline = deadline_after(timeout)
        try:
            while self.returncode is None:
                wait_s = None if deadline is None else max(deadline - time.monotonic(), 0)
                run_blocking(self._await_end(wait_s))
                if self.returncode is None and timeout is not None and has_passed(deadline):
                    raise standard.TimeoutExpired(self.args, timeout)
        except KeyboardInterrupt as interrupt:
            self._pass_on(interrupt)
            raise
        code: int = self.returncode
        return code

    def _await_end(self, wait_s: float | None) -> Op[None]:
        """Sets `returncode` if the run has finished. It may give up before `wait_s`."""
        is_terminating = self._stop is _TERMINATE
        if is_terminating:
            wait_s = _LOOK_AGAIN_S if wait_s is None else min(wait_s, _LOOK_AGAIN_S)
        status = expect(Status, (yield from wait_for(self._client, self._ref, {"wait_s": wait_s})))

        if status.state is State.FINISHED:
            self._status = status
            yield from self._stop_leftovers()
            self._conclude(status)
        elif is_terminating:
            yield from self._hurry_if_exited()

    def _conclude(self, status: Status) -> None:
        if status.pid is not None or status.outcome is Outcome.LOST:
            self.returncode = _returncode(status)
            return

        self.returncode = -signal.SIGKILL
        if status.outcome is Outcome.EXEC_FAILED:
            raise self._arguments.error_for(status)

    def _hurry_if_exited(self) -> Op[None]:
        """What outlasts a terminated program gets the usual time, and is then killed."""
        tree = yield from list_processes(self._client, self._ref)
        if self._stop is _TERMINATE and all(process.pid != self.pid for process in tree):
            self._stop = {"grace_s": 0, "kill_after_s": fields.PROGRAM["kill_after_s"].default}
            yield from stop_work(self._client, self._ref, self._stop)

    def _stop_leftovers(self) -> Op[None]:
        if self._stop is not None and self._status and self._status.leftovers_run_id:
            leftovers = Ref(self._status.leftovers_run_id, "local")
            yield from end(self._client, leftovers, _KILL if self._stop is _KILL else {})

    def send_signal(self, sig: int) -> None:
        """Sends a signal. It is no error if the program has gone.

        Args:
            sig: SIGKILL and the first SIGTERM go to the whole tree. Any other goes to the program
                alone.
        """
        if sig == signal.SIGKILL:
            self._stop = _KILL
            run_blocking(end(self._client, self._ref, _KILL))
        elif sig == signal.SIGTERM and self._stop is None:
            run_blocking(self._terminate())
            # The caller may be in a read, or a wait that began earlier. At exit no thread starts.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._see_to_the_rest, daemon=True).start()
        elif sig:
            self._deliver(sig, self.pid)

    def _terminate(self) -> Op[None]:
        self._stop = _TERMINATE
        stop = yield from stop_work(self._client, self._ref, _TERMINATE)
        if stop.status.leftovers_run_id:
            # The program has gone, so what it left gets only the usual time.
            yield from stop_work(self._client, self._ref, {"grace_s": 0})

    def _see_to_the_rest(self) -> None:
        with contextlib.suppress(Error):
            while self._stop is _TERMINATE:
                status = run_blocking(wait_for(self._client, self._ref, {"wait_s": _LOOK_AGAIN_S}))
                if status.state is State.FINISHED:
                    return
                run_blocking(self._hurry_if_exited())

    def _deliver(self, number: int, pid: int | None) -> None:
        # As in the standard module, a signal for a program that has gone is no error.
        with contextlib.suppress(ConflictError, NotFoundError):
            run_blocking(deliver(self._client, self._ref, {"signal": number}, pid=pid))

    def _pass_on(self, interrupt: BaseException) -> None:
        """Ctrl-C reaches a child through its terminal, which a run does not share."""
        if interrupt is not self._last_interrupt and not self._has_own_session:
            self._last_interrupt = interrupt
            self._deliver(signal.SIGINT, None)

    def _communicate(self, *arguments: Any) -> Any:
        try:
            return super()._communicate(*arguments)  # type: ignore[misc]
        except KeyboardInterrupt as interrupt:
            self._pass_on(interrupt)
            raise

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._pass_on(error)
        super().__exit__(kind, error, traceback)


class TimedPopen(Popen[Any]):
    """For a call that sees its program to the end. Its time-out is also the run's deadline."""

    def __init__(
        self, timeout: float | None, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        self._timeout = timeout
        super().__init__(*arguments, **options)

    def _amend(self, spec: Any) -> Any:
        if self._timeout is not None and self._timeout > 0:
            spec["timeout_s"] = min(float(self._timeout), 1e9)
            spec["kill_after_s"] = 0
        return spec

    def _confirm_start(self) -> None:
        """Left to the wait, since nobody needs the pid and a status costs a read."""

    def _wait(self, timeout: float | None) -> int:
        code = super()._wait(timeout)
        has_timed_out = self._status is not None and self._status.outcome is Outcome.TIMEOUT
        if has_timed_out and self._timeout is not None and self._stop is None:
            read = getattr(self, "_fileobj2output", {})
            stdout, stderr = (b"".join(read.get(s, ())) or None for s in (self.stdout, self.stderr))
            raise standard.TimeoutExpired(self.args, self._timeout, stdout, stderr)
        return code

    @contextlib.contextmanager
    def killed_on_error(self) -> Iterator[None]:
        try:
            yield
        except standard.TimeoutExpired as error:
            try:
                run_blocking(self._await_deadline())
            finally:
                self.kill()
            vars(error).update(run_id=self.run_id, timeout=self._timeout)
            raise
        except BaseException:
            self.kill()
            raise

    def _await_deadline(self) -> Op[None]:
        """Our clock can run out just before the runner's, and a kill would then read as a stop."""
        status = expect(Status, (yield from status_of(self._client, self._ref)))
        if status.deadline_at and status.deadline_at.timestamp() < time.time() + _LOOK_AGAIN_S:
            yield from wait_for(self._client, self._ref, {"wait_s": _MAX_DEADLINE_LAG_S})


def _returncode(status: Status) -> int:
    if status.signal is not None:
        return -number_of(status.signal)
    if status.exit_code is None:
        message = f"the result of {status.id} cannot be known ({status.describe_ending()})"
        raise standard.SubprocessError(message)
    if status.outcome is Outcome.LIMIT and status.exit_code == 0:
        # It would pass for a success, though the program was cut short or broke its limit.
        return -signal.SIGTERM
    return status.exit_code
