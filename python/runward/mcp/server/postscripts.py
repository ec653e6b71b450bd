"""What any reply may have added to it: `reused` and `also_ended`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import cast

import mcp_types as types

from runward._base.async_driver import run_async
from runward._base.errors import Error
from runward.mcp.budget import RESULT_BYTES, size_of
from runward.mcp.server.build import Proceed, Request, Result, failure, success
from runward.mcp.watched import Sightings

_FIELD_NAMES_BYTES = 60


async def add_postscripts(request: Request, proceed: Proceed) -> Result:
    """A wrapper of calls. It goes outermost, since it turns a refusal into its result."""
    sightings = request.client.wrapper(Sightings)
    reply: Mapping[str, object] = {}
    try:
        result = await proceed(request)
        if isinstance(result, types.CallToolResult):
            reply = result.structured_content or {}
    except Error as error:
        result = failure(error)
    finally:
        # Also if the call was cancelled: what it started goes on.
        sightings.watcher.note(sightings, reply)
    if not isinstance(result, types.CallToolResult):
        return result

    added: dict[str, object] = {}
    if (reply.get("run_id") or reply.get("batch_id")) in sightings.reused:
        added["reused"] = True
    size = size_of(reply) if reply else RESULT_BYTES // 2
    room = RESULT_BYTES if size > RESULT_BYTES else RESULT_BYTES - size - _FIELD_NAMES_BYTES
    # What the watcher looks at does not count as seen by the call.
    unobserved = request.client.without(sightings)
    added |= await run_async(sightings.watcher.also_ended(unobserved, room, sightings.finished))

    if not added:
        return result
    if not result.is_error:
        return success({**reply, **added})
    [said] = cast("list[types.TextContent]", result.content)
    said.text += f"\n{json.dumps(added)}"
    return result
