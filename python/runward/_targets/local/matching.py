"""Which tasks of a `--resume`'s input a batch already has. It runs where the batch is stored."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from runward._base.errors import ConflictError
from runward._model.requests import resolve_directory
from runward._targets.local import sandbox
from runward._targets.local.environment import path_of_env_file, resolve_batch

if TYPE_CHECKING:
    from runward._model import wire

#: With another of these, the same command does other work.
_SETTING = ("cwd", "env", "env_file", "input", "files")
#: These say nothing of how a task is run, or are runward's own.
_INCIDENTAL = {
    *_SETTING,
    *("argv", "command", "name", "labels", "title"),
    *("env_from_file", "env_file_inherits", "exact_paths", "from_flags"),
}

#: A spec with digests in place of the values of its `env`, `input` and `files`.
Fields = dict[str, Any]


class _Earlier(NamedTuple):
    position: int
    name: str
    has_succeeded: bool
    work: object
    #: The same without what the flags of an `--add-to` gave it, which its line does not have.
    work_as_written: object
    #: Only for a task that has not succeeded.
    fields: Fields


class Matcher:
    def __init__(self, batch_id: str, options: wire.BatchOptions, home: str | None) -> None:
        """Without a `home`, paths are compared as they were given."""
        self._id, self._options, self._home = batch_id, options, home
        self._defaults = options["defaults"]

    def compare(
        self, request: wire.Compare, stored: Iterable[tuple[wire.Spec, bool]]
    ) -> wire.CompareReply:
        specs, timeout_s = request.get("tasks", []), request.get("timeout_s")
        # At the start it was a default, and a repeat of that command line must mean the same.
        is_repeat = timeout_s == self._defaults.get("timeout_s")
        is_default = is_repeat and any("timeout_s" in spec for spec in specs)
        reply: wire.CompareReply = {
            "other_options": self._other_options(request["repeated"]),
            "replaces_timeouts": timeout_s is not None and not is_default,
            "erased": self._erased(),
            "again": [],
            "new": [],
        }
        if reply["other_options"] or not specs:
            return reply

        given = [self._concealed(self._with_real_paths(spec)) for spec in specs]
        earlier = [self._earlier(index, *each) for index, each in enumerate(stored)]
        for at, same in enumerate(self._find(given, earlier)):
            if same is None:
                reply["new"].append(at)
            elif not same.has_succeeded:
                _require_unchanged(same, given[at], reply["replaces_timeouts"])
                reply["again"].append({"index": same.position, "name": same.name})
        return reply

    def _erased(self) -> list[str]:
        secrets = cast("Fields", self._defaults).get("secrets", {})
        names = [f"env.{entry.partition('=')[0]}" for entry in secrets.get("env", ())]
        names += [f"files.{name}" for name in secrets.get("files", ())]
        return names + ["input"] * ("input" in secrets)

    def _other_options(self, asked: Mapping[str, object]) -> list[str]:
        whole = cast("wire.Spec", {**self._defaults, **asked})
        if self._home is not None and asked:
            # The file itself is not compared, so it need not be read.
            whole, _ = resolve_batch({**whole, "env_from_file": []}, [], self._home)
        resolved = self._concealed({name: cast("Fields", whole)[name] for name in asked})

        own: Fields = {**self._options, **self._concealed(self._defaults)}
        return [name for name in asked if resolved.get(name) != own.get(name)]

    def _find(self, given: list[Fields], earlier: list[_Earlier]) -> list[_Earlier | None]:
        """Work that stands several times is matched as often: by name, then successes first."""
        works = list(map(self._work_of, given))
        unmatched = {task.name: task for task in earlier}
        found = [unmatched.pop(fields.get("name", ""), None) for fields in given]
        for work, same in zip(works, found, strict=True):
            if same and work not in (same.work, same.work_as_written):
                other = "another command, cwd, env, input or files"
                message = f"{self._id} has a task named {same.name!r}, with {other}"
                raise ConflictError(message, "Rename the changed task, or start a new batch.")

        for key_of in (attrgetter("work"), attrgetter("work_as_written")):
            waiting: defaultdict[object, deque[_Earlier]] = defaultdict(deque)
            for task in sorted(unmatched.values(), key=lambda task: not task.has_succeeded):
                waiting[key_of(task)].append(task)
            for at, work in enumerate(works):
                if found[at] is None and waiting.get(work):
                    found[at] = unmatched.pop(waiting[work].popleft().name)
        return found

    def _earlier(self, position: int, spec: wire.Spec, has_succeeded: bool) -> _Earlier:
        fields = self._concealed(spec)
        work = as_written = self._work_of(fields)
        if "from_flags" in fields:
            line = {
                name: value
                for name, value in fields.items()
                if name not in _SETTING or not _is_from_flags(fields, name)
            }
            line["env"] = [
                entry
                for entry in line.get("env", ())
                if not _is_from_flags(fields, f"env.{entry.partition('=')[0]}")
            ]
            line["files"] = {
                name: digest
                for name, digest in line.get("files", {}).items()
                if not _is_from_flags(fields, f"files.{name}")
            }
            as_written = self._work_of(line)
        kept = {} if has_succeeded else fields
        return _Earlier(position, spec["name"], has_succeeded, work, as_written, kept)

    def _concealed(self, spec: Mapping[str, Any]) -> Fields:
        fields = dict(spec)
        if "env" in spec:
            entries = (entry.partition("=") for entry in spec["env"])
            fields["env"] = [f"{name}={self._digest(value)}" for name, _, value in entries]
        if "input" in spec:
            fields["input"] = self._digest(spec["input"])
        if "files" in spec:
            fields["files"] = {name: self._digest(text) for name, text in spec["files"].items()}

        secrets = fields.pop("secrets", {})
        return fields | {
            name: secrets[name] for name in ("env", "input", "files") if name in secrets
        }

    def _digest(self, value: str) -> str:
        """As `store/plan/secrets.rs` makes it."""
        salted = f"{self._id}{value}".encode("utf-8", "surrogateescape")
        return hashlib.sha256(salted).hexdigest()[:32]

    def _with_real_paths(self, spec: wire.Spec) -> wire.Spec:
        """As it would be stored. No file is read, since a successful task's may be gone."""
        if self._home is None or spec.keys().isdisjoint(("cwd", "writable", "readable", "hidden")):
            return spec
        cwd = resolve_directory(spec.get("cwd"), self._defaults["cwd"])
        return sandbox.resolve_paths(spec, cwd)

    def _work_of(self, fields: Fields) -> object:
        """Its command, with whatever setting it does not share with its batch."""
        setting = {name: fields[name] for name in _SETTING if fields.get(name)}
        if "env" in setting:
            setting["env"] = sorted(setting["env"])
        if setting.get("cwd") == self._defaults.get("cwd"):
            setting.pop("cwd", None)
        shared_file = "env_file" in self._defaults and path_of_env_file(self._defaults)
        if setting.get("env_file") == shared_file:
            del setting["env_file"]

        command = fields.get("command") or tuple(fields["argv"])
        return (command, json.dumps(setting, sort_keys=True)) if setting else command


def _is_from_flags(stored: Fields, name: str) -> bool:
    """With "*", any field may be."""
    return not {name, "*"}.isdisjoint(stored.get("from_flags", ()))


def _require_unchanged(task: _Earlier, given: Fields, replaces_timeouts: bool) -> None:
    """A task runs again with the fields that it was first given."""
    names = given.keys() | {name for name in task.fields if not _is_from_flags(task.fields, name)}
    names -= _INCIDENTAL | ({"timeout_s"} if replaces_timeouts else set())
    changed = sorted(name for name in names if given.get(name) != task.fields.get(name))
    if not changed:
        return

    message = f"task {task.name!r} cannot run again with another {' and '.join(changed)}"
    for_all = "give --timeout for every task, " if changed == ["timeout_s"] else ""
    raise ConflictError(message, f"Put that back as it was, {for_all}or start a new batch.")
