"""Waiting for local work, and stopping it: look, sleep on its descriptors, look again."""

from __future__ import annotations

import json
import time
from functools import partial

from runward import _native
from runward._ops import Json, Op, Wait, blocking, deadline_after, earliest, has_passed

#: How soon to look again when there is no event to sleep on: a port, or a broken FIFO.
_LOOK_AGAIN_S = 0.025
_QUICK_SCAN_BYTES = 256 << 10


_decode_prefix = json.JSONDecoder().raw_decode


def decode(text: str) -> Json:
    """Quicker than `json.loads`, for what the core wrote, which has no padding."""
    reply: Json = _decode_prefix(text)[0]
    return reply


def _sleep(watch: _native.Watch, until: float | None) -> Wait:
    if not watch.complete:
        until = earliest(until, deadline_after(_LOOK_AGAIN_S))
    return Wait(watch.filenos(), until)


def _id_of(status: Json) -> str:
    work_id: str = status.get("run_id") or status["batch_id"]
    return work_id


def progress_of(status: Json) -> int:
    """A number that grows as work goes on: bytes printed, or for a batch, tasks finished."""
    if "batch_id" in status:
        return int(status["total"] - status["queued"] - status["running"])
    return int(status["stdout_bytes"] + status["stderr_bytes"])


class _Conditions:
    """What ends a wait early, besides the work's finishing."""

    def __init__(self, client: _native.Client, scope: str, request: Json) -> None:
        self._client, self._scope = client, scope
        pattern = request.get("until_output")
        self._output = pattern and _native.OutputWait(pattern, request.get("cursor"))
        self._port = request.get("until_port")
        self._quiet_s = request.get("until_quiet_s")
        self._beyond = request.get("beyond")
        self._progress = 0
        self._quiet_at: float | None = None
        self.need_progress = bool(pattern or self._quiet_s or self._beyond is not None)

    def met(self, status: Json) -> Op[str | None]:
        earlier, self._progress = self._progress, progress_of(status)
        if self._output:
            scan = partial(self._client.has_printed, self._scope, _id_of(status), self._output)
            is_quick = self._progress - earlier <= _QUICK_SCAN_BYTES
            if scan() if is_quick else (yield from blocking(scan)):
                return "output"
        if self._port and self._client.is_listening(self._scope, _id_of(status), self._port):
            return "port"
        if self._beyond is not None and self._progress <= self._beyond:
            return None
        if not self._quiet_s:
            return None if self._beyond is None else "output"
        # A run that has not started is not being quiet.
        if status["state"] != "queued" and (self._quiet_at is None or self._progress != earlier):
            self._quiet_at = time.monotonic() + self._quiet_s
        return "quiet" if has_passed(self._quiet_at) else None

    def next_look(self) -> float | None:
        return earliest(self._quiet_at, deadline_after(_LOOK_AGAIN_S if self._port else None))


_CONDITIONS = frozenset(("until_output", "until_port", "until_quiet_s", "beyond"))


def wait(client: _native.Client, scope: str, request: Json) -> Op[Json]:
    """Waits up to `wait_s` (None: for ever) for the work to finish, or for a condition.

    Conditions: `until_output` (since `cursor`), `until_port`, `until_quiet_s`, and `beyond`, a
    value that `progress_of` must exceed. With `beyond`, quiet counts only once it has.
    """
    work_id, wait_s = request["id"], request["wait_s"]
    conditions = None if _CONDITIONS.isdisjoint(request) else _Conditions(client, scope, request)
    if wait_s == 0 and conditions is None:
        status = decode(client.status(scope, work_id))
        return {
            "status": status,
            "woke_on": "finished" if status["state"] == "finished" else "timeout",
        }
    deadline = deadline_after(wait_s)
    if conditions is None and (link := client.follow(scope, work_id)):
        ready = None
        try:
            ready = yield Wait([link.fileno()], deadline)
        finally:
            final = client.unfollow(link, bool(ready))
        if final:
            return {"status": decode(final), "woke_on": "finished"}
    while True:
        watch = client.watch(
            scope, work_id, conditions is not None and conditions.need_progress, None
        )
        try:
            status = decode(watch.status)
            if status["state"] == "finished":
                return {"status": status, "woke_on": "finished"}
            woke_on = conditions and (yield from conditions.met(status))
            if woke_on or has_passed(deadline):
                return {"status": status, "woke_on": woke_on or "timeout"}
            # A name could come to mean another run while we wait.
            work_id = _id_of(status)
            yield _sleep(
                watch, earliest(deadline, conditions.next_look()) if conditions else deadline
            )
        finally:
            watch.close()


def stop(client: _native.Client, scope: str, request: Json) -> Op[Json]:
    work_id, order = request["id"], {"kill_after_s": request.get("kill_after_s")}
    if key := request.get("key"):
        work_id, is_current = client.claim_stop(scope, work_id, key, order["kill_after_s"])
        if not is_current:
            status = decode(client.status(scope, work_id))
            return {"status": status, "acknowledged": True, "was_running": False}
    deadline = deadline_after(request["grace_s"])
    was_running = False
    if link := client.follow(scope, work_id):
        ready, sent_us = None, time.time_ns() // 1000
        try:
            if was_running := client.send_stop(link, order["kill_after_s"]):
                ready = yield Wait([link.fileno()], deadline)
        finally:
            final = client.unfollow(link, bool(ready))
        if final:
            status = decode(final)
            # A runner stores the end a moment before it says so on the link.
            was_running = status["ended_us"] >= sent_us
            return {"status": status, "acknowledged": True, "was_running": was_running}
    while True:
        watch = client.watch(scope, work_id, False, json.dumps(order))
        try:
            status = decode(watch.status)
            was_running |= watch.was_unfinished
            # If a batch is in another round, the one that we stopped has finished.
            is_over = order.setdefault("round", status.get("round")) != status.get("round")
            acknowledged = is_over or status["state"] == "finished"
            if acknowledged or has_passed(deadline):
                return {"status": status, "acknowledged": acknowledged, "was_running": was_running}
            work_id = _id_of(status)
            yield _sleep(watch, deadline)
        finally:
            watch.close()
