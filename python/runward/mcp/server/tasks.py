"""The Tasks extension on `run_wait`: a wait that is kept on disk, and outlasts the server."""

from __future__ import annotations

import asyncio
import os
import re
import time
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NotRequired, TypedDict, cast

import mcp_types as types
from mcp import MCPError, Method
from mcp.server import Server
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ConfigDict

from runward._base.async_driver import run_async
from runward._base.errors import Error, StorageError, TargetUnreachableError
from runward._client.routing import Client, Ref
from runward._client.waiting import wait_many
from runward._guard.files import Records, digest, timestamp
from runward.mcp.server.build import Context, Proceed, Request, Result, carry_out, failure, success
from runward.mcp.server.offer import TASKS_EXTENSION
from runward.mcp.tools.tool import MAX_WAIT_S, Arguments, Tool
from runward.mcp.tools.waits import is_approval_id

_SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"
#: As long as finished work is kept.
_TTL_S = 14 * 86_400
_POLL_INTERVAL_S = 1
_MAX_FOLLOWED = 100


class _Task(TypedDict):
    id: str
    account: str | None
    arguments: Arguments
    status: str
    created: float
    updated: float
    result: NotRequired[object]


class _TaskParams(types.RequestParams):
    task_id: str


class _Reply(types.Result):
    model_config = ConfigDict(extra="allow")


class _Notice(types.NotificationParams):
    model_config = ConfigDict(extra="allow")


_CHANGED = Method("notifications/tasks", _Notice)


def _is_declared(ctx: Context) -> bool:
    declared = ctx.session.client_capabilities and ctx.session.client_capabilities.extensions
    return ctx.protocol_version in MODERN_PROTOCOL_VERSIONS and TASKS_EXTENSION in (declared or ())


def _require_declared(ctx: Context) -> None:
    if ctx.protocol_version not in MODERN_PROTOCOL_VERSIONS:
        raise MCPError(types.METHOD_NOT_FOUND, "Method not found", ctx.method)
    if not _is_declared(ctx):
        needed: dict[str, object] = {"requiredCapabilities": {"extensions": {TASKS_EXTENSION: {}}}}
        message = f"the client has not declared {TASKS_EXTENSION}"
        raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, message, needed)


def _on_the_wire(task: _Task) -> dict[str, object]:
    return {
        "taskId": task["id"],
        "status": task["status"],
        "createdAt": timestamp(task["created"]),
        "lastUpdatedAt": timestamp(task["updated"]),
        "ttlMs": _TTL_S * 1000,
        "pollIntervalMs": _POLL_INTERVAL_S * 1000,
        **({"result": task["result"]} if "result" in task else {}),
    }


class Tasks:
    """A task is only the stored arguments of a wait. Whoever asks about it looks at the work."""

    def __init__(self, home: str, tool: Tool, client_for: Callable[[Context], Client]) -> None:
        # Each account has its own, so that it can neither see nor crowd out another's.
        self._records_of = lru_cache(1024)(
            lambda account: Records(home, f"tasks/{digest(account)}")
        )
        self._tool, self._client_for = tool, client_for
        self._endings: weakref.WeakValueDictionary[str, asyncio.Event]
        self._endings = weakref.WeakValueDictionary()

    def add_to(self, server: Server[Any]) -> None:
        server.extensions[TASKS_EXTENSION] = {}
        handlers = {"get": self._get, "update": self._update, "cancel": self._cancel}
        for name, handler in handlers.items():
            method = Method(f"tasks/{name}", _TaskParams, _Reply, name_param="taskId")
            server.add_method(method, handler)
        listen = types.SubscriptionsListenRequestParams
        server.add_request_handler("subscriptions/listen", listen, self._listen)

    async def wrap_call(self, request: Request, proceed: Proceed) -> Result:
        """Turns a wait for unfinished work into a task, unless it was not to wait at all."""
        if request.tool is not self._tool or not _is_declared(request.ctx):
            return await proceed(request)
        arguments = self._tool.check(request.params.arguments or {})
        if any(map(is_approval_id, arguments["ids"])):
            # An answer is used up by the next call, so a stored task could not report it.
            return await proceed(request)
        at_once = request.params.model_copy(update={"arguments": {**arguments, "wait_s": 0}})
        now = await carry_out(request._replace(params=at_once))
        if now.structured_content["woke_on"] == "finished" or arguments.get("wait_s") == 0:
            return now
        # A name could come to mean another run while the task lasts.
        client = request.client.within(arguments.get("workspace"))
        refs = [Ref(work_id, arguments.get("target")) for work_id in arguments["ids"]]
        statuses = await run_async(wait_many(client, refs, mode="all", wait_s=0))
        created = time.time()
        task: _Task = {
            "id": f"t-{os.urandom(16).hex()}",
            "account": client.scope["account"],
            "arguments": {**arguments, "ids": [status.id for status in statuses]},
            "status": "working",
            "created": created,
            "updated": created,
        }
        self._store(task)
        return {"resultType": "task", **_on_the_wire(task)}

    def _store(self, task: _Task) -> None:
        records = self._records_of(task["account"])
        records.put(task["id"], dict(task), task["created"] + _TTL_S, synced=False)

    def _reread(self, task: _Task) -> _Task | None:
        return cast("_Task | None", self._records_of(task["account"]).get(task["id"]))

    def _find(self, client: Client, task_id: object) -> _Task | None:
        if not isinstance(task_id, str) or not re.fullmatch("t-[0-9a-f]{32}", task_id):
            return None
        return cast("_Task | None", self._records_of(client.scope["account"]).get(task_id))

    def _require(self, ctx: Context, params: _TaskParams) -> _Task:
        _require_declared(ctx)
        if task := self._find(self._client_for(ctx), params.task_id):
            return task
        raise MCPError(types.INVALID_PARAMS, f"not_found: there is no task {params.task_id!r:.80}")

    def _end(self, task: _Task, status: str, result: object = None) -> _Task:
        """The first ending stays."""
        task = self._reread(task) or task
        if task["status"] == "working":
            task = {**task, "status": status, "updated": time.time()}
            if result is not None:
                task["result"] = result
            self._store(task)
        if event := self._endings.get(task["id"]):
            event.set()
        return task

    async def _look(self, client: Client, task: _Task, wait_s: float) -> _Task:
        if task["status"] != "working":
            return task
        try:
            op = self._tool.run(client, {**task["arguments"], "wait_s": wait_s})
            if (reply := await run_async(op))["woke_on"] != "finished":
                return task
            result = success(reply)
        except (TargetUnreachableError, StorageError):
            # The work goes on, and the next look may reach it.
            await asyncio.sleep(min(wait_s, _POLL_INTERVAL_S))
            return task
        except Error as error:
            result = failure(error)
        dumped = result.model_dump(mode="json", by_alias=True, exclude_none=True)
        return self._end(task, status="completed", result=dumped)

    async def _get(self, ctx: Context, params: _TaskParams) -> _Reply:
        task = await self._look(self._client_for(ctx), self._require(ctx, params), 0)
        return _Reply.model_validate(_on_the_wire(task))

    async def _update(self, ctx: Context, params: _TaskParams) -> _Reply:
        """A wait never asks for input, so there is nothing that a response could be for."""
        self._require(ctx, params)
        return _Reply()

    async def _cancel(self, ctx: Context, params: _TaskParams) -> _Reply:
        """Ends the wait and not the work, as cancelling the call would."""
        task = await self._look(self._client_for(ctx), self._require(ctx, params), 0)
        self._end(task, status="cancelled")
        return _Reply()

    async def _listen(
        self, ctx: Context, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        asked = (params.notifications.model_extra or {}).get("taskIds")
        task_ids = asked[:_MAX_FOLLOWED] if isinstance(asked, list) else []
        if task_ids:
            _require_declared(ctx)
        client = self._client_for(ctx)
        tasks = {task["id"]: task for each in task_ids if (task := self._find(client, each))}
        # Serving this method makes the SDK offer changes to the tool list. There never are any.
        stays_open = params.notifications.tools_list_changed or None
        honoured = {"toolsListChanged": stays_open, "taskIds": list(tasks) if task_ids else None}
        meta = {_SUBSCRIPTION_ID: ctx.request_id}
        acknowledged = types.SubscriptionsAcknowledgedNotification.model_validate(
            {"params": {"notifications": honoured, "_meta": meta}}
        )
        await ctx.session.send_notification(acknowledged, ctx.request_id)

        async def tell(task: _Task) -> None:
            notice = {**_on_the_wire(await self._until_ended(client, task)), "_meta": meta}
            await ctx.session.notify(_CHANGED, _Notice.model_validate(notice))

        async with asyncio.TaskGroup() as group:
            for task in tasks.values():
                group.create_task(tell(task))
        if stays_open or not task_ids:
            await asyncio.Event().wait()
        return types.SubscriptionsListenResult(_meta=meta)

    async def _until_ended(self, client: Client, task: _Task) -> _Task:
        ended = self._endings.setdefault(task["id"], asyncio.Event())
        while (task := self._reread(task) or task)["status"] == "working":
            look = asyncio.create_task(self._look(client, task, MAX_WAIT_S))
            told = asyncio.create_task(ended.wait())
            try:
                await asyncio.wait((look, told), return_when=asyncio.FIRST_COMPLETED)
            finally:
                look.cancel()
                told.cancel()
            if look.done():
                task = look.result()
            elif self._reread(task) is None:
                return {**task, "status": "cancelled"}
        return task
