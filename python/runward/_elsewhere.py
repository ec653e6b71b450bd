"""Unfinished work outside a caller's workspace, so that no listing hides it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from runward._errors import InvalidArgumentError
from runward._ops import Op
from runward._results import Page
from runward._service import Given, S, Service
from runward.targets import operations

if TYPE_CHECKING:
    from runward import _wire as wire


def unfinished_elsewhere(service: Service, target: str | None) -> Op[dict[str, int]]:
    """How many runs and batches each other workspace of the target has unfinished, if any."""
    request: wire.List = {
        "batches": True,
        "states": ["stopping"],
        "limit": 1,
        "count_elsewhere": True,
    }
    reply = yield from service.dispatch(service._target(target), operations.LIST, request)
    return reply.get("elsewhere", {})


def all_workspaces(service: Service, target: str | None) -> Op[list[str]]:
    """Those that this machine knows, and any other with unfinished work on the target."""
    busy = yield from unfinished_elsewhere(service, target)
    return sorted({service.scope["workspace"], *service.workspaces(), *busy})


def page_of_all(service: Service, kind: type[S], given: Given, target: str | None) -> Op[Page[S]]:
    """`Service.listing` over every workspace. Its cursor is the time of the next one's creation."""
    cursor, limit = given.get("cursor"), given["limit"]
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 20):
        hint = "Repeat the call that gave it, or pass none to start again."
        raise InvalidArgumentError(f"{cursor!r:.80} is not a cursor of all workspaces", hint)
    newest_us = int(cursor) if cursor else math.inf

    found: list[S] = []
    for workspace in (yield from all_workspaces(service, target)):
        query, enough = {**given, "cursor": None, "limit": limit + 1}, len(found) + limit + 1
        while True:
            page = yield from service.within(workspace).listing(kind, query, target)
            found += (each for each in page.items if _created_us(each) <= newest_us)
            if page.cursor is None or len(found) >= enough:
                break
            query["cursor"] = page.cursor

    found.sort(key=_created_us, reverse=True)
    return Page(found[:limit], str(_created_us(found[limit])) if len(found) > limit else None)


def _created_us(status: object) -> int:
    return int(vars(status)["created_us"])
