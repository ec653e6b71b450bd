"""Flags made from the fields' own definitions, which also check the values."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from runward._base.ops import T
from runward._model.checks import MAX_FILES_BYTES
from runward._model.fields import SIDE_COMMANDS, TARGET, WORKSPACE, Field, table
from runward.cli.names import workspace_of

Command = TypeVar("Command", bound=Callable[..., Any])

_SHORT = {"command": "-c", "concurrency": "-j", "env": "-e", "keys": "-k", "limit": "-n"}
_METAVARS = {
    "command": "LINE",
    "cwd": "DIR",
    "env": "NAME=VALUE",
    "files": "PATH|NAME=TEXT",
    "idempotency_key": "KEY",
    "keys": "KEY",
    "max_file_mb": "MIB",
    "max_memory_mb": "MIB",
    "max_stack_mb": "MIB",
    "min_free_mb": "MIB",
    "port": "PORT",
    **dict.fromkeys(SIDE_COMMANDS, "LINE"),
    "target": "NAME",
    "until_port": "PORT",
    "watch": "GLOB",
    "watch_ignore": "GLOB",
}
_KIND_METAVARS = {
    "name": "NAME",
    "names": "NAME",
    "paths": "PATH",
    "ports": "PORT",
    "variables": "NAME",
    "hosts": "HOST",
    "modules": "MODULE,...",
    "pool": "NAME=A,B",
    "pattern": "REGEX",
    "integer": "N",
    "signal": "SIGNAL",
    "url_path": "PATH",
}
_NUMBER_AND_UNIT = re.compile(r"(-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) ?([a-z]*)")


def _quantity(name: str, units: Mapping[str, float], examples: str) -> Callable[[str], float]:
    """Reads a number, which may be followed by a unit."""

    def convert(value: str) -> float:
        parts = _NUMBER_AND_UNIT.fullmatch(value.lower())
        if parts is None or parts[2] not in units:
            raise click.BadParameter(f"{value!r} is not a {name} such as {examples}.")
        return float(parts[1]) * units[parts[2]]

    return convert


_TIME = _quantity(
    "time", {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}, "30, 1.5s, 10m, 2h or 7d"
)
_SIZE = _quantity(
    "size",
    {"": 1}
    | {
        prefix + suffix: 1024**power
        for power, prefix in enumerate("kmgt", start=1)
        for suffix in ("", "b", "ib")
    },
    "4096, 64K, 10M or 2G",
)


class WrittenNumber(float):
    """A fraction from a JSON file. As text, version 1.10 must not turn into 1.1."""

    def __init__(self, text: str) -> None:
        self.text = text


def as_text(value: object) -> str:
    if isinstance(value, WrittenNumber):
        return value.text
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_typed(fields: Mapping[str, object]) -> dict[str, object]:
    """Fields from a JSON file, which may be written as their flags are, as in "10m"."""
    taken = dict(fields)
    for name, value in fields.items():
        if isinstance(value, str) and name.endswith(("_s", "_bytes")):
            # What is no quantity is left for the field's own check to refuse.
            with contextlib.suppress(click.BadParameter):
                taken[name] = (_TIME if name.endswith("_s") else _SIZE)(value)
        elif name == "depends_on" and isinstance(value, str | int):
            taken[name] = [value]
        elif name == "env" and isinstance(value, dict):
            numbers = {key: each for key, each in value.items() if isinstance(each, int | float)}
            taken[name] = value | {key: as_text(each) for key, each in numbers.items()}
    return taken


def _read_env(
    ctx: click.Context, param: click.Parameter, entries: tuple[str, ...]
) -> dict[str, str] | None:
    env = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not equals and name not in os.environ:
            raise click.BadParameter("give NAME=VALUE, or the NAME of a variable that is set here.")
        env[name] = value if equals else os.environ[name]
    return env or None


def _read_files(
    ctx: click.Context, param: click.Parameter, entries: tuple[str, ...]
) -> dict[str, str | bytes] | None:
    files: dict[str, str | bytes] = {}
    for entry in entries:
        name, equals, text = entry.partition("=")
        if not equals and (os.path.isabs(entry) or ".." in entry.split("/")):
            name = os.path.basename(entry)
        if name in files:
            raise click.BadParameter(f"two files would be named {name!r}.")
        files[name] = text if equals else _content_of(entry)
    return files or None


def _content_of(path: str) -> bytes:
    """One byte more than is allowed is enough for the field's check to refuse it."""
    try:
        with open(path, "rb") as file:
            return file.read(MAX_FILES_BYTES + 1)
    except OSError as error:
        message = f"cannot read {path!r}: {error.strerror}. Give a file's path, or NAME=TEXT."
        raise click.BadParameter(message) from None


def _read_pool(
    ctx: click.Context, param: click.Parameter, entries: tuple[str, ...]
) -> dict[str, list[str]] | None:
    pool = {}
    for entry in entries:
        name, _, values = entry.partition("=")
        if "" in values.split(",") or name in pool:
            raise click.BadParameter("give each NAME once, as in CUDA_VISIBLE_DEVICES=0,1.")
        pool[name] = values.split(",")
    return pool or None


def _read_modules(
    ctx: click.Context, param: click.Parameter, entries: tuple[str, ...]
) -> list[str] | None:
    return [name.strip() for entry in entries for name in entry.split(",")] or None


def read_workspace(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    return text and workspace_of(text)


def _option(field: Field) -> Callable[[Command], Command]:
    flag = "--" + field.name.replace("_", "-")
    names = [field.name, *filter(None, [_SHORT.get(field.name)]), flag]
    settings: dict[str, Any] = {
        "metavar": _METAVARS.get(field.name) or _KIND_METAVARS.get(field.kind)
    }
    if field.name.endswith("_s"):
        # `--timeout 10m` reads better than `--timeout-s 10m`.
        names.append(flag.removesuffix("-s"))
        names += ["--delay"] if field.name == "start_delay_s" else []
        settings = {"type": _TIME, "metavar": "TIME"}
    elif field.name.endswith("_bytes"):
        settings = {"type": _SIZE, "metavar": "SIZE"}
    elif field.name == "workspace":
        settings = {"callback": read_workspace, "metavar": "NAME|PATH"}
    elif field.kind == "boolean":
        settings = {"is_flag": True, "callback": lambda ctx, param, value: value or None}
    elif field.kind == "env":
        settings |= {"multiple": True, "callback": _read_env}
    elif field.kind == "files":
        settings |= {"multiple": True, "callback": _read_files}
    elif field.kind == "modules":
        settings |= {"multiple": True, "callback": _read_modules}
    elif field.kind == "pool":
        settings |= {"multiple": True, "callback": _read_pool}
    elif field.kind in ("words", "names", "paths", "ports", "variables", "hosts"):
        settings |= {"multiple": True, "callback": lambda ctx, param, value: value or None}
        settings["type"] = int if field.kind == "ports" else str
    elif field.kind == "choice":
        settings["type"] = click.Choice(field.choices)
    else:
        settings["type"] = {"integer": int, "number": float}.get(field.kind, str)
    return click.option(*names, help=field.summary, **settings)


def options(fields: Mapping[str, Field], **helps: str) -> Callable[[Command], Command]:
    """A flag for each field but `argv`, passed by the field's name, and None unless it is given.

    `helps` replace descriptions that do not fit the command.
    """

    def decorate(command: Command) -> Command:
        for field in reversed(list(fields.values())):
            if field.kind != "argv":
                worded = field._replace(help=helps[field.name]) if field.name in helps else field
                command = _option(worded)(command)
        return command

    return decorate


def given(values: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in values.items() if value is not None}


def take(values: dict[str, Any], fields: Mapping[str, Field]) -> dict[str, Any]:
    """Removes the values of some fields, and returns those that were given."""
    return given({name: values.pop(name, None) for name in fields})


def whereabouts(command: Command) -> Command:
    """`--workspace` and `--target`, for a command about work that exists."""
    return options(
        table(WORKSPACE, TARGET),
        workspace="Look only in this workspace, or in that of the project at this path.",
        target="Look only on this target. An id finds its own.",
    )(command)
