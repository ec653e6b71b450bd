"""A stop by name also ends the leftovers of earlier work that had the name.

A name stands for its newest work. Without this, a daemon that an earlier run had started could be
stopped only by someone who still knew that run's id.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from typing import TYPE_CHECKING, Any

from runward._base.errors import Error, NotFoundError
from runward._base.ops import Op, deadline_after
from runward._client.listing import list_kind
from runward._client.routing import Client, Ref
from runward._client.stopping import Stopped, stop_many, stop_work
from runward._client.waiting import status_of
from runward._model.fields import DEFAULT_GRACE_S, STOP
from runward._model.results import BatchStatus, Status, StopResult

if TYPE_CHECKING:
    from runward._model import shapes

_ID = re.compile(r"[rb]-[0-9a-f]{12}")


def is_name(reference: str) -> bool:
    """Whether it is a name, or a task of a batch that is given by its name."""
    head = reference.partition("/")[0]
    return head[:1] not in ("", ".") and not _ID.fullmatch(head)


def earlier_with_leftovers(
    client: Client, reference: str, latest: Status | BatchStatus
) -> Op[list[Ref]]:
    """If `reference` is the name of `latest`: earlier work of that name whose leftovers run."""
    if not is_name(reference) or "/" in reference:
        return []
    if not client.target(latest.target).keeps_leftovers:
        return []

    scope = client.within(latest.workspace)
    unfinished = yield from list_kind(scope, Status, latest.target, "unfinished", None)
    origins = {each.leftovers_of.partition("/")[0] for each in unfinished if each.leftovers_of}
    found = []
    for origin in sorted(origins - {latest.id}):
        with contextlib.suppress(NotFoundError):
            found.append((yield from status_of(scope, Ref(origin, latest.target))))

    # A repeat with a key must not reach work that has taken the name since.
    earlier = (each for each in found if each.created_at <= latest.created_at)
    return [Ref.of(each) for each in earlier if each.name == reference]


def stop_as_named(
    client: Client, ref: Ref, reference: str, given: shapes.Stop
) -> Op[StopResult[Any]]:
    """Stops `ref`, which the caller knows as `reference`, and that name's earlier leftovers."""
    until = deadline_after(STOP.check(given).get("grace_s", DEFAULT_GRACE_S))
    stop = yield from stop_work(client, ref, given)
    return (yield from with_earlier_stopped(client, reference, stop, given, until))


def with_earlier_stopped(
    client: Client, reference: str, stop: Stopped, order: shapes.Stop, until: float | None
) -> Op[Stopped]:
    """Follows up the stop of a name's newest work, and returns one result for all that it ended.

    No wait goes past `until`, a time of `time.monotonic()`.
    """
    earlier = yield from earlier_with_leftovers(client, reference, stop.status)
    if not earlier:
        return stop
    results = yield from stop_many(client, earlier, order, grace_s=None, until=until)

    warnings, acknowledged = list(stop.status.warnings), stop.acknowledged
    for ref, result in zip(earlier, results, strict=True):
        if isinstance(result, Error):
            fate = f"could not be stopped: {str(result).removesuffix('.')}"
        else:
            fate = "has been stopped too" if result.acknowledged else "is still stopping"
        warnings.append(f"What {ref.id} left running under the same name {fate}.")
        acknowledged &= not isinstance(result, Error) and result.acknowledged

    status = dataclasses.replace(stop.status, warnings=warnings)
    return dataclasses.replace(stop, status=status, acknowledged=acknowledged, was_running=True)
