"""What is sent to another host, and what is sent again when the link breaks."""

from __future__ import annotations

import itertools
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from runward._base.errors import TargetUnreachableError, UnsupportedError, error_from_json
from runward._base.ops import Json, Op, blocking, wait_for_future
from runward._model import operations
from runward._model.operations import Operation, Reply, Request
from runward._targets.base import Target
from runward._targets.settings import Section
from runward._targets.ssh import protocol
from runward._targets.ssh.client import Settings
from runward._targets.ssh.link import LOCK, Link, LinkBroken, cannot_run_ssh

if TYPE_CHECKING:
    from runward._model import wire

#: A call is given up after so many links have broken under it in quick succession.
_ATTEMPTS = 3
_call_numbers = itertools.count(1)


def _encode(operation: Operation[Any, Any], call: protocol.Call) -> bytes:
    request = call["request"]
    if operations.START.matches(request, operation) and request.get("foreground"):
        hint = "Give input as data, and read the output from the run."
        raise UnsupportedError("open files cannot be handed to a run on another host", hint)
    if operation.asks_for_owner(request):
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

    def call(
        self, operation: Operation[Request, Reply], scope: wire.Scope, request: Request
    ) -> Op[Reply]:
        call: protocol.Call = {
            "call": 0,
            "operation": operation.name,
            "scope": scope,
            "request": request,
        }
        if operation.resend == "by_key" and not request.get("key"):
            # So that a second sending cannot act on a later round, or a later run of the name.
            call["key"] = os.urandom(16).hex()
        began = time.monotonic()
        answer = yield from self._send_until_answered(operation, call, began)
        if "reply" not in answer:
            error = answer["error"]
            raise error_from_json({**error, "message": f"on {self.name}: {error['message']}"})
        reply = answer["reply"]
        if operation is operations.STOP and "again" in call:
            # The first sending may be what ended it. The two hosts' clocks need not agree.
            began_us = answer["at_us"] - (time.monotonic() - began) * 1e6
            reply["was_running"] |= (reply["status"].get("ended_us") or 0) >= began_us
        typed: Reply = reply
        return typed

    def _send_until_answered(
        self, operation: Operation[Any, Any], call: protocol.Call, began: float
    ) -> Op[Json]:
        request, breaks = call["request"], 0
        earlier_link = self._link
        while True:
            call["call"] = number = next(_call_numbers)
            encode = partial(_encode, operation, call)
            frame = (yield from blocking(encode)) if operation.is_large else encode()
            sent = time.monotonic()
            try:
                return (yield from self._exchange(number, frame))
            except LinkBroken as broken:
                # An attempt to connect that began before this call may have been refused before
                # it, too. This call then makes an attempt of its own.
                is_quick = time.monotonic() - sent < self._settings.connect_timeout_s / 4
                if not broken.was_connected and is_quick and self._link is earlier_link is not None:
                    earlier_link = None
                    continue
                if broken.was_connected:
                    call["again"] = True
                    # A wait may last for days, and see many links come and go.
                    lasted = time.monotonic() - sent > self._settings.connect_timeout_s
                    breaks = 1 if lasted and operation is operations.WAIT else breaks + 1
                if not broken.was_connected or operation.resend == "never" or breaks == _ATTEMPTS:
                    hint = f"{_consequence(operation, call)} {broken.cause.hint}".lstrip()
                    raise TargetUnreachableError(broken.cause.message, hint) from None
            if allowed_s := request.get(operation.timer):
                left_s = max(allowed_s - (time.monotonic() - began), 0)
                call["request"] = {**request, operation.timer: left_s}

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


def _consequence(operation: Operation[Any, Any], call: protocol.Call) -> str:
    """What a caller must know about the work, when its call has had no answer."""
    if "again" in call and (doubt := operation.doubt_about(call["request"])):
        return doubt
    if operation.makes_work:
        return "Nothing was started."
    work = call["request"].get("id", "")
    # `Supervisor.run` has no other way to tell its caller the id.
    return f"{work} is not affected." if work.startswith(("r-", "b-")) else ""
