"""What is served in place of a server that could not start.

A host shows nobody what a server printed before it exited. So the reason is served instead: as
the instructions, as the description of the only tool, and as the error of any call.
"""

from __future__ import annotations

from runward._base.errors import Error
from runward.mcp.budget import clip
from runward.mcp.server.offer import ALWAYS_LOADED, Offer
from runward.mcp.server.opening import answer_opening

_REASON_BYTES = 700
_REMEDY = "Tell the user, who must correct this and then restart the host."


def serve_refusal(error: Error) -> None:
    """Returns at the end of input."""
    # One line, since Codex shows no more of the instructions. A path in it may not be UTF-8.
    reason = " ".join(str(error).split()).encode(errors="backslashreplace").decode()
    message = f"runward could not start, so it runs nothing: {clip(reason, _REASON_BYTES)}"
    notice = f"{message.removesuffix('.')}. {_REMEDY}"
    tool = {
        "name": "why_not_started",
        "description": notice,
        "inputSchema": {"type": "object", "properties": {}},
        "annotations": {"readOnlyHint": True, "openWorldHint": False},
        **ALWAYS_LOADED,
    }
    offer = Offer([tool], lambda: notice)
    unread = answer_opening(offer)
    if unread is None:
        return

    from runward.mcp.server.build import build_refusing_server
    from runward.mcp.server.stdio import serve_stdio

    serve_stdio(build_refusing_server(offer, f"{error.code}: {notice}"), unread)
