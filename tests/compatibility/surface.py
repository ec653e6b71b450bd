"""Everything that a program may rely on, one fact a line. Run this file to record new ones.

A recorded fact is never removed: a change that needs that would break a released program.
"""

import dataclasses
import enum
import inspect
import json
import typing
from pathlib import Path

import click

import runward
import runward.aio
import runward.subprocess
from runward.cli import runward as command_line
from support.mcp_client import serve, whole_schemas

RECORD = Path(__file__).with_name("surface.txt")


def of_function(name, function):
    yield f"{'async ' * inspect.iscoroutinefunction(function)}{name}()"
    parameters = inspect.signature(function).parameters.values()
    plain = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
    yield f"{name} needs {[each.name for each in plain if each.default is each.empty]}"
    for position, each in enumerate(parameters):
        if each.kind is each.VAR_KEYWORD:
            (fields,) = typing.get_args(eval(each.annotation, function.__globals__))
            yield from (f"{name}({field}=)" for field in fields.__annotations__)
            continue
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{name} takes {each.name} at {position}"
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"{name}({each.name}={'' if each.default is each.empty else repr(each.default)})"


def of_python():
    # Names alone: the signatures are the standard module's, and vary with Python's version.
    yield from (f"runward.subprocess.{export}" for export in runward.subprocess.__all__)
    for module in (runward, runward.aio):
        for export in module.__all__:
            name, value = f"{module.__name__}.{export}", getattr(module, export)
            yield name
            if not inspect.isclass(value):
                continue
            if issubclass(value, enum.Enum):
                yield from (f"{name}.{member.name} = {member.value}" for member in value)
            elif issubclass(value, Exception):
                yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
                yield f"{name}.code = {value.code}"
            else:
                yield from of_class(name, value)


def of_class(name, kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    for member in {*dir(kind), *(field.name for field in fields)}:
        if not member.startswith("_") or (member == "__init__" and kind.__name__ == "Supervisor"):
            value = getattr(kind, member, None)
            is_method = inspect.isfunction(value)
            yield from of_function(f"{name}.{member}", value) if is_method else [f"{name}.{member}"]


def of_commands():
    context = click.Context(command_line)
    for name in [*command_line.list_commands(context), "serve-target"]:
        yield f"runward {name}"
        for parameter in command_line.get_command(context, name).params:
            is_option = isinstance(parameter, click.Option)
            takes = " VALUE" if is_option and not parameter.is_flag else ""
            for spelling in parameter.opts + parameter.secondary_opts:
                yield f"runward {name} {spelling if is_option else spelling.upper()}{takes}"


def of_schema(name, schema):
    kinds = schema.get("type", [])
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        yield f"{name} is {json.dumps(kind)}"
    yield from (f"{name} may be {choice}" for choice in schema.get("enum", ()))
    for field, inner in schema.get("properties", {}).items():
        yield from of_schema(f"{name}.{field}", inner)
    if "items" in schema:
        yield from of_schema(f"{name}[]", schema["items"])


def of_tools():
    with serve("--tools", "all") as client:
        tools = client.tools()
    accepted = whole_schemas()
    for tool in tools.values():
        name = f"tool {tool['name']}"
        yield f"{name} needs {sorted(tool['inputSchema'].get('required', ()))}"
        yield from of_schema(f"{name} in", accepted[tool["name"]])
        yield from of_schema(f"{name} out", tool["outputSchema"])
        hints = {hint: value for hint, value in tool["annotations"].items() if hint != "title"}
        yield from (f"{name} {hint} {value}" for hint, value in hints.items())


def present():
    return {*of_python(), *of_commands(), *of_tools()}


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(recorded() | present())))
