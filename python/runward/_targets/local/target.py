"""This machine, through the Rust core."""

from __future__ import annotations

import json
import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, cast

from runward import _native
from runward._base.errors import InvalidArgumentError, UnsupportedError
from runward._base.ops import Op, blocking, ready
from runward._model.checks import OWNED, Implied
from runward._model.fields import ENFORCED
from runward._model.operations import Operation, Reply, Request
from runward._model.task_file import SELF_CONTAINED
from runward._targets.base import Target
from runward._targets.local import sending
from runward._targets.local.environment import resolve_batch, resolve_run
from runward._targets.local.rereading import read_env_files
from runward._targets.local.steps import decode, drive

if TYPE_CHECKING:
    from runward._model import wire

RUNNER = os.path.join(os.path.dirname(os.path.abspath(_native.__file__)), "runward-runner")
# At once, since `uvx` and `pipx` may delete the file before the first call.
_native.retain_executable(RUNNER)
#: Reads and input beyond this size are worth a thread's hand-over, to keep an event loop free.
_QUICK_BYTES = 256 << 10

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@lru_cache(maxsize=64)
def _encode_scope(*items: tuple[str, object]) -> str:
    return _encode(dict(items))


class LocalTarget(Target):
    kind = "local"
    name = "local"
    foreground_lifetime = Implied.FOREGROUND
    shares_files = True

    def __init__(self, home: str) -> None:
        self.home = home
        self._force_fallback = os.environ.get("RUNWARD_FORCE_FALLBACK", "") not in ("", "0")
        self._connect()
        _open_targets.add(self)

    def _connect(self) -> None:
        self.core = _native.Client(self.home, RUNNER, self._force_fallback)

    def call(
        self, operation: Operation[Request, Reply], scope: wire.Scope, request: Request
    ) -> Op[Reply]:
        """An operation with no method of its name here is one call to the core."""
        encoded_scope = _encode_scope(*scope.items())
        if method := getattr(self, f"_{operation.name}", None):
            op: Op[Reply] = method(encoded_scope, request)
            return op
        carry_out = partial(self.core.carry_out, operation.name, encoded_scope, _encode(request))
        return _decode(blocking(carry_out))

    def close(self) -> None:
        self.core.close()

    def capabilities(self) -> dict[str, bool]:
        always = (
            "runs",
            "batches",
            "cancel",
            "input",
            "pty",
            "lifetime_owner",
            "max_running",
            "slots",
        )
        found: dict[str, bool] = json.loads(self.core.capabilities())
        return found | dict.fromkeys(always, True)

    def status_now(self, scope: wire.Scope, reference: str) -> wire.Status:
        """As `status`, for a caller that is not an operation. The store answers at once."""
        return self._reply(_encode(scope), reference)["status"]

    def workspaces(self) -> list[str]:
        """Those that the store knows."""
        return self.core.workspaces()

    def prune(self, policy: Mapping[str, object]) -> Any:
        return decode(self.core.prune(_encode(policy)))

    def diagnose(self) -> Any:
        return decode(self.core.diagnose())

    def forget_machine(self, machine: str) -> int:
        return self.core.forget_machine(machine)

    def events(self, scope: wire.Scope, since_us: int, *, follow: bool) -> _native.Operation:
        return self.core.events(_encode(scope), _encode({"since_us": since_us, "follow": follow}))

    def resolve_run(self, spec: wire.Spec, scope: wire.Scope) -> wire.Spec:
        return resolve_run(spec, self.home, scope)

    def resolve_batch(
        self, defaults: wire.Spec, tasks: list[wire.Spec]
    ) -> tuple[wire.Spec, list[wire.Spec]]:
        return resolve_batch(defaults, tasks, self.home)

    def _describe(self, scope: str, request: wire.Empty) -> Op[wire.Description]:
        return ready({"version": _native.VERSION, "capabilities": self.capabilities()})

    def _require_support(self, spec: wire.Spec, owner: str = "") -> None:
        for name in ENFORCED:
            # A sandbox judges ports itself, on any kernel that has a sandbox.
            if name == "allow_ports" and spec.get("sandbox"):
                continue
            if spec.get(name, False) is not False and not self.capabilities()[name]:
                hint = "Leave it out, or use a target whose capabilities include it."
                raise UnsupportedError(f"{owner}{name} cannot be enforced on this machine", hint)

    def _start(self, scope: str, request: wire.Start) -> Op[wire.StatusReply]:
        spec = request["spec"]
        self._require_support(spec)
        if spec.get("watch") and not self.capabilities()["watch"]:
            raise UnsupportedError("watch needs Linux", "Leave it out, and restart by hand.")
        if spec.get("sandbox"):
            spec = _naming_env_defaults(spec, request)
        spec = resolve_run(spec, self.home, decode(scope))
        if request.get("rehearse"):
            job = _encode({"id": request["id"], "spec": spec})
            reply: wire.StatusReply = decode(self.core.rehearse(scope, job, _env_block(request)))
            return reply

        text, data = spec.pop("input", None), request.get("input_bytes")
        if text is not None:
            data = text.encode("utf-8", "surrogateescape")
        key, spool = request.get("key"), bool(request.get("spool"))
        job = _encode({"id": request["id"], "key": key, "spool": spool, "spec": spec})
        defaults, foreground = _env_block(request), request.get("foreground") or []

        prepare = partial(self.core.start, scope, job, defaults, foreground, data)
        start = prepare() if len(data or b"") <= _QUICK_BYTES else (yield from blocking(prepare))
        run_id = yield from drive(start)
        if request.get("id_only"):
            return {"status": cast("wire.Status", {"run_id": run_id})}
        return self._reply(scope, run_id)

    def _check_tasks(
        self, tasks: list[wire.Spec], is_owned: bool, is_sandboxed: bool = False
    ) -> None:
        # One task for each mix of fields, since asking the kernel takes time.
        mixes = {}
        for index, task in enumerate(tasks):
            if len(task) > 1:
                label = f"task {task.get('name', index)!r}: "
                mixes[tuple(task.get(name, False) is not False for name in ENFORCED)] = task, label
                if is_owned and task.get("lifetime") == "detached":
                    message = f"{label}it cannot be detached in a batch that ends with its owner"
                    raise InvalidArgumentError(message, "Make the batch's lifetime detached.")
        for task, label in mixes.values():
            self._require_support({"sandbox": is_sandboxed, **task}, label)

    def _encode_batch(self, request: wire.StartBatch) -> str:
        defaults = request["options"]["defaults"]
        self._require_support(defaults)
        if "min_free_mb" in request["options"] and sys.platform != "linux":
            raise UnsupportedError("min_free_mb needs Linux", "Lower the concurrency instead.")
        is_owned = (request.get("lifetime") or defaults.get("lifetime")) in OWNED
        self._check_tasks(request["tasks"], is_owned, defaults.get("sandbox", False))

        # A task that is added later may be sandboxed too.
        is_open = request["options"].get("open")
        if is_open or any(each.get("sandbox") for each in (defaults, *request["tasks"])):
            defaults = _naming_env_defaults(defaults, request)
        defaults, tasks = resolve_batch(defaults, request["tasks"], self.home)
        options = {**request["options"], "defaults": defaults}
        return _encode(
            {
                **_pick(request, "id", "key", "spool", "lifetime"),
                "options": options,
                "tasks": tasks,
            }
        )

    def check_batch(self, request: wire.StartBatch) -> None:
        self._encode_batch(request)
        super().check_batch(request)

    def _start_batch(self, scope: str, request: wire.StartBatch) -> Op[wire.StatusReply]:
        plan = yield from blocking(partial(self._encode_batch, request))
        start = self.core.start_batch(scope, plan, _env_block(request), request.get("task_file"))
        return self._reply(scope, (yield from drive(start)))

    def _retry(self, scope: str, request: wire.Retry) -> Op[wire.StatusReply]:
        order = _pick(request, "id", "key", "lifetime", "spool", "tuning", "only", "env_files")
        if "env_files" not in order:
            read = partial(self.read_env_files, decode(scope), request)
            order["env_files"] = yield from blocking(read)
        retry = self.core.retry(scope, _encode(order), _env_block(request))
        return self._reply(scope, (yield from drive(retry)))

    def _add(self, scope: str, request: wire.Add) -> Op[wire.AddReply]:
        is_plain = all(map(SELF_CONTAINED.issuperset, request["tasks"]))
        encode = (
            partial(_encode, request) if is_plain else partial(self._encode_add, scope, request)
        )
        text = (
            encode() if is_plain and len(request["tasks"]) < 100 else (yield from blocking(encode))
        )
        reply: wire.AddReply = decode((yield from drive(self.core.amend(scope, text))))
        return reply

    def _encode_add(self, scope: str, request: wire.Add) -> str:
        self._check_tasks(request["tasks"], is_owned=False)
        defaults = self.options_of(decode(scope), request["id"])["defaults"]
        _, tasks = resolve_batch(defaults, request["tasks"], self.home)
        return _encode({**request, "tasks": tasks})

    def options_of(self, scope: wire.Scope, batch: str) -> wire.BatchOptions:
        """What a task that is added to this batch inherits. Its `env_file` counts as read."""
        options = self._stored_options(scope, batch)
        if "env_file" in options["defaults"]:
            # Only the keeper has the variables.
            options["defaults"].setdefault("env_from_file", [])
        return options

    def _stored_options(self, scope: wire.Scope, batch: str) -> wire.BatchOptions:
        reply = self.core.carry_out("batch_options", _encode(scope), _encode({"id": batch}))
        options: wire.BatchOptions = json.loads(reply)
        return options

    def stored_tasks(self, scope: wire.Scope, batch: str) -> Iterator[wire.Spec]:
        """Each task's own fields, in input order, with its name filled in."""
        return (spec for spec, _ in self._tasks_and_successes(scope, batch))

    def _tasks_and_successes(
        self, scope: wire.Scope, batch: str
    ) -> Iterator[tuple[wire.Spec, bool]]:
        asking, start = partial(self.core.carry_out, "stored_tasks", _encode(scope)), 0
        while page := json.loads(asking(json.dumps([batch, start]))):
            yield from page
            start += len(page)

    def read_env_files(self, scope: wire.Scope, request: wire.Retry) -> wire.EnvFiles:
        """The files that a retry needs, as they are now."""
        nothing: wire.EnvFiles = {"readings": [], "of_tasks": {}}
        about = _encode({"id": request["id"]})
        if not json.loads(self.core.carry_out("may_have_env_files", _encode(scope), about)):
            return nothing

        batch, _, task = request["id"].partition("/")
        status = self._reply(_encode(scope), batch)["status"]
        if status["state"] != "finished":
            # The keeper has the words for that.
            return nothing

        only = {task} if task else set(request["only"]) if "only" in request else None
        tasks = [
            (index, spec)
            for index, (spec, has_succeeded) in enumerate(self._tasks_and_successes(scope, batch))
            if not has_succeeded and (only is None or spec["name"] in only)
        ]
        may_be_open = request.get("tuning", {}).get("open") or status.get("outcome") != "completed"
        if not tasks and not may_be_open:
            return nothing
        defaults = self._stored_options(scope, batch)["defaults"]
        return read_env_files(defaults, tasks, self.home, scope)

    def _compare(self, scope: str, request: wire.Compare) -> Op[wire.CompareReply]:
        from runward._targets.local.matching import Matcher

        def compare() -> wire.CompareReply:
            options = self._stored_options(decode(scope), request["id"])
            matcher = Matcher(
                request["id"], options, None if request.get("as_given") else self.home
            )
            return matcher.compare(request, self._tasks_and_successes(decode(scope), request["id"]))

        return blocking(compare)

    def _tune(self, scope: str, request: wire.Tune) -> Op[wire.StatusReply]:
        return _decode(drive(self.core.amend(scope, _encode(request))))

    def _reply(self, scope: str, work_id: str) -> wire.StatusReply:
        return {"status": json.loads(self.core.status(scope, work_id))}

    def _wait(self, scope: str, request: wire.Wait) -> Op[wire.WaitReply]:
        return _decode(drive(self.core.wait(scope, _encode(request))))

    def _stop(self, scope: str, request: wire.Stop) -> Op[wire.StopReply]:
        return _decode(drive(self.core.stop(scope, _encode(request))))

    def _restart(self, scope: str, request: wire.Restart) -> Op[wire.RestartReply]:
        return _decode(drive(self.core.restart(scope, _encode(request))))

    def _send(self, scope: str, request: wire.Send) -> Op[wire.SendReply]:
        return sending.send(self.core, scope, request)

    def _read(self, scope: str, request: wire.Read) -> Op[wire.ReadReply]:
        if request["view"] == "screen":
            return (yield from sending.read_screen(self.core, scope, request))
        query = {
            **_pick(request, "cursor", "grep", "max_bytes"),
            "view": request["view"],
        }
        read = partial(self.core.read_text, scope, request["id"], _encode(query))
        is_quick = "grep" not in query and request["max_bytes"] <= _QUICK_BYTES
        reply: wire.ReadReply = decode(read() if is_quick else (yield from blocking(read)))
        return reply

    def _read_bytes(self, scope: str, request: wire.ReadBytes) -> Op[wire.BytesReply]:
        position, limit = request["position"], request["limit"]
        arguments = (scope, request["id"], request["stream"] == "stderr", position, limit)
        data = self.core.read_spool(*arguments) if request.get("spool") else None
        if data is None:
            read = partial(self.core.read_bytes, *arguments)
            position, data = read() if limit <= _QUICK_BYTES else (yield from blocking(read))
        return {"position": position, "data": data}

    def _list(self, scope: str, request: wire.List) -> Op[wire.ListReply]:
        return _decode(blocking(partial(self.core.list, scope, _encode(request))))

    def _limit(self, scope: str, request: wire.Limit) -> Op[wire.Limit]:
        if "max_running" in request:
            self.core.set_max_running(scope, request["max_running"])
        return ready({"max_running": self.core.max_running(scope)})


def _pick(request: Mapping[str, object], *names: str) -> dict[str, object]:
    return {name: request[name] for name in names if request.get(name) is not None}


def _naming_env_defaults(spec: wire.Spec, request: wire.Launch) -> wire.Spec:
    """They go among the inherited variables, of which a sandbox gets only those that are named."""
    names = [entry.partition("=")[0] for entry in request.get("env_defaults", ())]
    return {**spec, "env_default_names": names} if names else spec


def _env_block(request: wire.Launch) -> bytes:
    entries = request.get("env_defaults")
    return os.fsencode("\0".join(entries) + "\0") if entries else b""


def _decode(op: Op[str]) -> Op[Any]:
    return decode((yield from op))


_open_targets: weakref.WeakSet[LocalTarget] = weakref.WeakSet()


def _after_fork() -> None:
    # The child must neither share the parent's runners nor meet a lock that a thread held.
    _native.after_fork()
    for target in _open_targets:
        target._connect()


os.register_at_fork(after_in_child=_after_fork)
