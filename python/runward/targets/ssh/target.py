"""What is sent to another host, and what is sent again when the link breaks."""

from __future__ import annotations

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

from runward._errors import TargetUnreachableError, UnsupportedError, error_from_json
from runward._ops import Json, Op, blocking, wait_for_future
from runward._settings import Section
from runward.targets.base import Operation, Target
from runward.targets.ssh import protocol
from runward.targets.ssh.client import Settings
from runward.targets.ssh.link import LOCK, Link, LinkBroken, cannot_run_ssh

STARTS = ("start", "start_batch")
#: A call is given up after so many links have broken under it in quick succession.
_ATTEMPTS = 3
_call_numbers = itertools.count(1)


def specs_in(request: Json) -> Iterator[Json]:
    """Every mapping of run fields: a run's, or a batch's defaults and tasks."""
    yield request.get("spec", {})
    yield request.get("options", {}).get("defaults", {})
    yield from request.get("tasks", ())


def _encode(call: Json) -> bytes:
    request = call["request"]
    if request.get("foreground"):
        hint = "Give input as data, and read the output from the run."
        raise UnsupportedError("open files cannot be handed to a run on another host", hint)
    if any(each.get("lifetime") == "owner" for each in (request, *specs_in(request))):
        raise UnsupportedError(
            "lifetime=owner is not available over SSH, where a dropped link must stop nothing",
            "Leave it out, and bound the work with timeout_s.",
        )
    return protocol.encode(call)


class SshTarget(Target):
    kind = "ssh"
    _link: Link | None = None

    def __init__(self, name: str, section: Section, home: str) -> None:
        self.name = name
        self._settings = Settings.read(name, section)

    def call(self, operation: Operation, scope: Json, request: Json) -> Op[Json]:
        call: Json = {"operation": operation, "scope": scope, "request": request}
        if operation in ("stop", "retry") and not request.get("key"):
            # So that a second sending cannot act on a later round, or a later run of the name.
            call["key"] = os.urandom(16).hex()
        began = time.monotonic()
        answer = yield from self._send_until_answered(call, began)
        if "reply" not in answer:
            error = answer["error"]
            raise error_from_json({**error, "message": f"on {self.name}: {error['message']}"})
        reply: Json = answer["reply"]
        if operation == "stop" and "again" in call:
            # The first sending may be what ended it. The two hosts' clocks need not agree.
            began_us = answer["at_us"] - (time.monotonic() - began) * 1e6
            reply["was_running"] |= (reply["status"].get("ended_us") or 0) >= began_us
        return reply

    def _send_until_answered(self, call: Json, began: float) -> Op[Json]:
        operation, request = call["operation"], call["request"]
        breaks = 0
        while True:
            call["call"] = number = next(_call_numbers)
            encode = partial(_encode, call)
            frame = (yield from blocking(encode)) if operation == "start_batch" else encode()
            sent = time.monotonic()
            try:
                return (yield from self._exchange(number, frame))
            except LinkBroken as broken:
                if broken.was_connected:
                    call["again"] = True
                    # A wait may last for days, and see many links come and go.
                    lasted = time.monotonic() - sent > self._settings.connect_timeout_s
                    breaks = 1 if lasted and operation == "wait" else breaks + 1
                # Input is the one thing that the other host cannot know for a repeat.
                if not broken.was_connected or operation == "send" or breaks == _ATTEMPTS:
                    hint = f"{_consequence(call)} {broken.cause.hint}".lstrip()
                    raise TargetUnreachableError(broken.cause.message, hint) from None
            spent_s = time.monotonic() - began
            call["request"] = request | {
                name: max(request[name] - spent_s, 0)
                for name in ("wait_s", "grace_s")
                if request.get(name)
            }

    def _exchange(self, number: int, frame: bytes) -> Op[Json]:
        link = None
        try:
            with LOCK:
                while self._link is None or (future := self._link.submit(number, frame)) is None:
                    self._link = Link(self._settings)
                link = self._link
            yield from wait_for_future(future)
            return future.result()
        except OSError as error:
            cause = cannot_run_ssh(self._settings, error)
            raise LinkBroken(cause, was_connected=link is not None) from None
        finally:
            if link is not None:
                link.abandon(number)

    def close(self) -> None:
        if self._link is not None:
            self._link.close()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, modules may be gone already, and ssh ends by itself when its input does.
        if self._link is not None and not is_exiting():
            self._link.retire()


def _consequence(call: Json) -> str:
    """What a caller must know about the work, when its call has had no answer."""
    operation, work = call["operation"], call["request"].get("id", "")
    if "again" not in call and operation in STARTS:
        return "Nothing was started."
    if "again" in call:
        if operation in STARTS:
            remedy = (
                "repeat the call with its key"
                if call["request"].get("key")
                else "look that up before starting it again"
            )
            return f"It may have started, or may yet start, as {work}: {remedy}."
        if operation == "retry":
            return f"{work} may have been reopened."
        if operation == "stop":
            return f"The stop may not have reached {work}: send it again."
        if operation == "send":
            return f"The input may have reached {work}: read its output before sending it again."
    # `Supervisor.run` has no other way to tell its caller the id.
    return f"{work} is not affected." if work.startswith(("r-", "b-")) else ""
