"""The traced Python process. It plays a scenario, and tells the tracer of each call and result."""

import asyncio
import dis
import functools
import inspect
import os
import pickle
import sys
import traceback
from collections import Counter

import runward
import runward.aio
from sweep.scenarios import PATIENT_S, run_another

#: A write to this descriptor is a note. The tracer reads it before the caller can go on.
NOTES = 200

_PACKAGE = os.path.dirname(runward.__file__)
_HANDLES = (runward.Run, runward.Batch, runward.aio.Run, runward.aio.Batch)
_RESUME = dis.opmap["RESUME"]
#: A step that one call repeats is tried this many times. The rest are further turns of a loop.
_TURNS = 2


def note(kind, *details):
    os.write(NOTES, pickle.dumps((kind, *details)))


def statuses_in(result):
    if isinstance(result, list):
        return [status for each in result for status in statuses_in(each)]
    if isinstance(result, runward.StopResult | runward.Output):
        result = result.status
    return [result.to_json()] if isinstance(result, runward.Status | runward.BatchStatus) else []


class Plain:
    """Makes calls of the blocking API."""

    api = runward

    def __init__(self, fault=None):
        self.fault = fault
        self.calls, self.steps = Counter(), Counter()
        self.call = ""

    def begin(self, name):
        self.calls[name] += 1
        self.call = f"{name}{self.calls[name]}"

    def make(self, call):
        result = call()
        return list(result) if inspect.isgenerator(result) else result

    def is_due(self, step):
        """Counts a step, and says whether the fault belongs here."""
        step = f"python:{self.call}:{step}"
        self.steps[step] += 1
        is_due = f"{step}:{self.steps[step]}" == self.fault.point
        if is_due:
            note("fired", self.fault)
        return is_due

    def points(self):
        turns = ((step, range(1, min(count, _TURNS) + 1)) for step, count in self.steps.items())
        return [f"{step}:{turn}" for step, each in turns for turn in each]


class Interrupting(Plain):
    """Raises where CPython looks for signals: as a function begins, and as a C function returns."""

    def make(self, call):
        sys.setprofile(self.step)
        try:
            return super().make(call)
        finally:
            sys.setprofile(None)

    def step(self, frame, event, callee):
        code = frame.f_code
        if event not in ("call", "c_return") or not code.co_filename.startswith(_PACKAGE):
            return
        if event == "call":
            # Signals are not looked for on the way back into `yield from`, nor by a `throw`.
            operation, origin = code.co_code[frame.f_lasti : frame.f_lasti + 2]
            if operation != _RESUME or origin & 3 > 1:
                return

        step = code.co_qualname.replace("<", "").replace(">", "")
        if self.is_due(step if event == "call" else f"{step}/{callee.__name__}"):
            raise KeyboardInterrupt


class Cancelling(Plain):
    """Makes calls of the async API, and cancels one at one of its waits."""

    api = runward.aio

    def __init__(self, fault):
        super().__init__(fault)
        self.loop = asyncio.new_event_loop()

    def make(self, call):
        async def complete():
            result = call()
            if inspect.isasyncgen(result):
                return [each async for each in result]
            return await result if inspect.isawaitable(result) else result

        async def watch():
            return await _Watched(complete(), self.before_wait)

        return self.loop.run_until_complete(watch())

    def before_wait(self, future):
        if not self.is_due("wait"):
            return
        task = asyncio.current_task()
        if self.fault.kind == "cancel-late" and future is not None:
            future.add_done_callback(lambda _: task.cancel())
        else:
            task.cancel()

    def points(self):
        return [f"{step}:{n + 1}" for step, count in self.steps.items() for n in range(count)]


class _Watched:
    """Awaits a coroutine, and shows `before_wait` each future on which it is about to sleep."""

    def __init__(self, coroutine, before_wait):
        self.coroutine, self.before_wait = coroutine, before_wait

    def __await__(self):
        advance, value = self.coroutine.send, None
        while True:
            try:
                future = advance(value)
            except StopIteration as end:
                return end.value

            self.before_wait(future)
            try:
                advance, value = self.coroutine.send, (yield future)
            except asyncio.CancelledError as error:
                advance, value = self.coroutine.throw, error


class Noted:
    """A supervisor, run or batch of either API, as a blocking one whose calls are noted."""

    def __init__(self, target, maker):
        self._target, self._maker = target, maker

    def __getattr__(self, name):
        member = getattr(self._target, name)
        return functools.partial(self._call, name, member) if callable(member) else member

    def _call(self, name, method, /, *args, **fields):
        note("calling", name, getattr(self._target, "id", None), args, fields)
        self._maker.begin(name)
        result = self._maker.make(functools.partial(method, *args, **fields))

        if isinstance(result, _HANDLES):
            note("returned", result.id, [])
            return Noted(result, self._maker)
        note("returned", None, statuses_in(result))
        if isinstance(result, runward.StopResult):
            note("stopped", result.acknowledged, result.status.to_json())
        return result


def _attempt(act, sup):
    """Returns whether it was interrupted."""
    try:
        act(sup)
    except (KeyboardInterrupt, asyncio.CancelledError):
        note("interrupted")
        return True
    except runward.Error as error:
        note("refused", error.code, str(error))
    except AssertionError as error:
        note("surprised", traceback.extract_tb(error.__traceback__)[-1].line)
    except Exception:
        note("broke", traceback.format_exc(limit=-3))
    return False


def _settle(sup):
    """Stops what would never end, and waits for the rest."""

    def stays(status):
        # A program named `loop` is one that is restarted for as long as nobody stops it.
        is_endless = not {"stay", "loop"}.isdisjoint(status.argv)
        is_endless = is_endless or "leftovers_of" in status.to_json()
        return is_endless and status.deadline_at is None

    runs, batches = sup.list(), [sup.get_batch(each.id) for each in sup.list_batches()]
    for status in filter(stays, runs):
        sup.get(status.id).stop(PATIENT_S)
    for batch in batches:
        if any(map(stays, batch.results())):
            batch.stop(PATIENT_S)
        batch.wait()
    for status in runs:
        successor = sup.get(status.id).wait().to_json().get("leftovers_run_id")
        if successor:
            sup.get(successor).stop(PATIENT_S)


def play(home, act, fault=None):
    """`fault` is one of those in Python. With an empty point, the points are only reported."""
    maker = Plain() if fault is None else (Interrupting, Cancelling)["cancel" in fault.kind](fault)
    # Python itself drops an exception that is raised in a finalizer.
    sys.unraisablehook = lambda dropped: note("dropped", repr(dropped.exc_value))
    sup = Noted(maker.api.Supervisor(home), maker)

    if _attempt(act, sup):
        # The host lives on, and its supervisor must be as good as before.
        _attempt(_settle, sup)
        _attempt(run_another, sup)
    if fault and not fault.point:
        note("points", fault.kind, maker.points())


def succeed(home, act):
    """What somebody does who comes after the caller, whatever became of it."""
    sup = Noted(runward.Supervisor(home), Plain())
    if act:
        _attempt(act, sup)
    _attempt(_settle, sup)
