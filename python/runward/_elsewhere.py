"""Unfinished work outside a caller's workspace, so that no listing hides it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runward._ops import Op
from runward._service import Service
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
