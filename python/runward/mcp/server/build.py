"""The SDK's server over a list of tools. Every call passes through `answer`."""

from __future__ import annotations

import asyncio
import itertools
import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import mcp_types as types
from mcp.server import Server, ServerRequestContext

from runward import __version__
from runward._base.async_driver import run_async
from runward._base.errors import Error, NotFoundError, TargetUnreachableError
from runward._client.routing import Client
from runward.mcp.budget import clip
from runward.mcp.server.offer import SERVER_NAME, Offer
from runward.mcp.tools.tool import MAX_CALL_S, Tool

MAX_REQUEST_BYTES = 4 << 20
_PROGRESS_EVERY_S = 2.0
_ERROR_PART_BYTES = 2000
_SURROGATE = re.compile("[\ud800-\udfff]")

Context: TypeAlias = ServerRequestContext[Any, Any]
Result: TypeAlias = types.CallToolResult | types.InputRequiredResult | dict[str, object]


class Request(NamedTuple):
    """One `tools/call`, with the client that is to carry it out."""

    ctx: Context
    params: types.CallToolRequestParams
    tool: Tool
    client: Client
    #: How much of the call's time a wrapper has used already.
    spent_s: float = 0


Proceed: TypeAlias = Callable[[Request], Awaitable[Result]]
#: Runs in place of a call. It may call `proceed` any number of times, with a changed request or
#: not, and sees a refusal as a raised `runward.Error`. A mapping that it returns is sent as it is.
Wrapper: TypeAlias = Callable[[Request, Proceed], Awaitable[Result]]

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def _without_surrogates(text: str, backslash: str = "\\") -> str:
    """Shows a byte that was not UTF-8 as `\\xff`. A lone surrogate cannot be sent at all."""

    def shown(match: re.Match[str]) -> str:
        byte = ord(match[0]) - 0xDC00
        return f"{backslash}x{byte:02x}" if 0x80 <= byte <= 0xFF else "\ufffd"

    return _SURROGATE.sub(shown, text)


def success(reply: Mapping[str, object]) -> types.CallToolResult:
    text = _encode(reply)
    if not text.isascii() and _SURROGATE.search(text):
        text = _without_surrogates(text, backslash="\\\\")
        reply = json.loads(text)
    return types.CallToolResult(
        content=[types.TextContent(type="text", text=text)], structured_content=reply
    )


def failure(error: Error) -> types.CallToolResult:
    """Text alone: some clients hold even an error's structured content to the output schema."""
    shorter = Error(clip(error.message, _ERROR_PART_BYTES), clip(error.hint, _ERROR_PART_BYTES))
    return _error_result(_without_surrogates(f"{error.code}: {shorter}"))


def _error_result(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)], is_error=True)


async def _report_progress(ctx: Context) -> None:
    for beat in itertools.count(1):
        await asyncio.sleep(_PROGRESS_EVERY_S)
        waited_s = beat * _PROGRESS_EVERY_S
        await ctx.session.report_progress(waited_s, message=f"Still waiting after {waited_s:g} s")


async def carry_out(request: Request) -> types.CallToolResult:
    """Checks the arguments and runs the handler. Cancelling it ends a wait, and never a run."""
    op = request.tool.run(request.client, request.params.arguments or {}, request.spent_s)
    try:
        async with asyncio.timeout(MAX_CALL_S - request.spent_s) as limit:
            return success(await run_async(op))
    except TimeoutError:
        if not limit.expired():
            raise
        hint = "What was asked may still happen. List the runs before you ask again."
        raise TargetUnreachableError(f"no answer in {MAX_CALL_S:g} s", hint) from None


class _Server(Server[Any]):
    """Its instructions are written for each client, since the policy may have changed."""

    write_instructions: Callable[[], str]

    @property
    def instructions(self) -> str | None:
        return self.write_instructions()

    @instructions.setter
    def instructions(self, unused: str | None) -> None:
        pass


def _server_of(
    offer: Offer, answer: Callable[[Context, types.CallToolRequestParams], Awaitable[Any]]
) -> Server[Any]:
    listed = [types.Tool.model_validate(entry) for entry in offer.tools]
    schemas = {tool.name: tool.input_schema for tool in listed}

    async def list_tools(
        ctx: Context, params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        return types.ListToolsResult(tools=listed)

    server = _Server(
        SERVER_NAME,
        version=__version__,
        get_tool_input_schema=schemas.get,
        on_list_tools=list_tools,
        on_call_tool=answer,
    )
    server.write_instructions = offer.write_instructions
    return server


def build_refusing_server(offer: Offer, reason: str) -> Server[Any]:
    """Every call of it fails with `reason`."""

    async def answer(ctx: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        return _error_result(reason)

    return _server_of(offer, answer)


def build_server(
    offer: Offer,
    tools: Sequence[Tool],
    client_for: Callable[[Context], Client],
    wrappers: Sequence[Wrapper],
) -> Server[Any]:
    """`client_for` gives each call its client. The first of `wrappers` is the outermost."""
    by_name = {tool.served_name: tool for tool in tools}
    proceed: Proceed = carry_out
    for wrapper in reversed(wrappers):
        proceed = partial(_wrapped, wrapper, proceed)

    async def answer(ctx: Context, params: types.CallToolRequestParams) -> Any:
        wants_progress = ctx.meta is not None and ctx.meta.get("progress_token") is not None
        reporter = asyncio.create_task(_report_progress(ctx)) if wants_progress else None
        try:
            if params.name not in by_name:
                # The protocol suggests an error of its own, but callers rely on this result.
                hint = f"This server has: {', '.join(by_name)}."
                raise NotFoundError(f"there is no tool named {params.name!r:.80}", hint)
            return await proceed(Request(ctx, params, by_name[params.name], client_for(ctx)))
        except Error as error:
            return failure(error)
        finally:
            if reporter is not None:
                reporter.cancel()

    return _server_of(offer, answer)


def _wrapped(wrapper: Wrapper, proceed: Proceed, request: Request) -> Awaitable[Result]:
    return wrapper(request, proceed)
