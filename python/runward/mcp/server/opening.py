"""Answers a host's first requests over stdio, before the SDK is imported.

Importing the SDK takes about a second. Codex waits only that long for a server's tools, and then
asks its model without them. So the greeting and the list of tools are answered here, and
everything else is left to the SDK.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
from typing import Any

from runward import __version__
from runward.mcp.server.offer import SERVER_NAME, TASKS_EXTENSION, Offer

#: The id under which the SDK is given an `initialize` that has been answered already.
REPLAY_ID = "runward/answered-already"
#: A client that asks for any other revision negotiates with the SDK.
_HANDSHAKE_REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_STATELESS_REVISION = "2026-07-28"
_META = "io.modelcontextprotocol/"
_SERVER_INFO = {"name": SERVER_NAME, "version": __version__}
#: A host that is silent for this long is in no hurry, and the time is better spent on the import.
_PATIENCE_S = 0.5
_READ_BYTES = 1 << 16


def answer_opening(offer: Offer) -> bytes | None:
    """Returns what the SDK must read before the rest of the input, or None if nothing is left."""
    replay = unread = b""
    while True:
        line, newline, rest = unread.partition(b"\n")
        if not newline:
            if len(unread) >= _READ_BYTES or not select.select([0], [], [], _PATIENCE_S)[0]:
                return replay + unread
            chunk = _read()
            if not chunk:
                return replay + unread if unread else None
            unread += chunk
            continue

        message = _parsed(line)
        if replay and message.get("method") == "notifications/initialized":
            replay, unread = replay + line + newline, rest
            continue

        result = _result_for(message, offer, is_initialized=bool(replay))
        if result is None:
            return replay + unread

        _send({"jsonrpc": "2.0", "id": message["id"], "result": result})
        unread = rest
        if message["method"] == "initialize":
            replay = json.dumps(message | {"id": REPLAY_ID}).encode() + newline
        elif message["method"] == "tools/list":
            return replay + unread


def _parsed(line: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(message := json.loads(line), dict):
            return message
    return {}


def _result_for(
    message: dict[str, Any], offer: Offer, *, is_initialized: bool
) -> dict[str, object] | None:
    """None for any message that is not plainly one of those that open a conversation."""
    match message:
        case {"jsonrpc": "2.0", "id": int() | str(), "method": str(method)}:
            params = message.get("params") or {}
        case _:
            return None

    revision = _stateless_revision(params)
    if is_initialized:
        return {"tools": offer.tools} if method == "tools/list" and revision is None else None
    if method == "initialize":
        return _greeting(params, offer)
    if revision != _STATELESS_REVISION:
        return None

    envelope: dict[str, object] = {
        "resultType": "complete",
        "cacheScope": "private",
        "ttlMs": 0,
        "_meta": {f"{_META}serverInfo": _SERVER_INFO},
    }
    if method == "server/discover":
        return envelope | _discovery(offer)
    return envelope | {"tools": offer.tools} if method == "tools/list" else None


def _stateless_revision(params: object) -> object:
    match params:
        case {"_meta": dict(meta)} if isinstance(meta.get(f"{_META}clientCapabilities"), dict):
            return meta.get(f"{_META}protocolVersion")
    return None


def _greeting(params: object, offer: Offer) -> dict[str, object] | None:
    match params:
        case {
            "protocolVersion": revision,
            "capabilities": dict(),
            "clientInfo": {"name": str(), "version": str()},
        } if revision in _HANDSHAKE_REVISIONS:
            return {
                "protocolVersion": revision,
                "capabilities": _capabilities(offer, announces_changes=False),
                "serverInfo": _SERVER_INFO,
                "instructions": offer.write_instructions(),
            }
    return None


def _discovery(offer: Offer) -> dict[str, object]:
    return {
        "supportedVersions": [_STATELESS_REVISION],
        # The SDK announces changes wherever it serves subscriptions, which tasks need.
        "capabilities": _capabilities(offer, announces_changes=offer.has_tasks),
        "instructions": offer.write_instructions(),
    }


def _capabilities(offer: Offer, *, announces_changes: bool) -> dict[str, object]:
    extensions: dict[str, object] = {"extensions": {TASKS_EXTENSION: {}}} if offer.has_tasks else {}
    return {"tools": {"listChanged": announces_changes}, **extensions}


def _read() -> bytes:
    try:
        return os.read(0, _READ_BYTES)
    except ConnectionError:
        return b""


def _send(reply: dict[str, object]) -> None:
    unsent = memoryview(json.dumps(reply, separators=(",", ":")).encode() + b"\n")
    # If the client has gone, the end of input follows.
    with contextlib.suppress(ConnectionError):
        while unsent:
            select.select([], [1], [])
            with contextlib.suppress(BlockingIOError):
                unsent = unsent[os.write(1, unsent) :]
