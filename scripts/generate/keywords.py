"""The typed dictionaries that are made from the tables of fields."""

import re
import textwrap
from collections.abc import Callable, Mapping

from generate import output
from generate.field_text import paragraphs
from runward._model import fields
from runward._model.checks import Field, Kind

_SOURCE = "python/runward/_model/fields.py"

#: For each kind of field: the type that a caller may give, and the type that its check returns.
_TYPES: dict[Kind, tuple[str, str]] = {
    "text": ("Word", "str"),
    "data": ("str | bytes", "str"),
    "word": ("str", "str"),
    "name": ("str", "str"),
    "label": ("str", "str"),
    "pattern": ("str", "str"),
    "url_path": ("str", "str"),
    "argv": ("Sequence[Word]", "list[str]"),
    "names": ("Sequence[str | int]", "list[str]"),
    "words": ("Sequence[str]", "list[str]"),
    "paths": ("Sequence[Word]", "list[str]"),
    "variables": ("Sequence[str]", "list[str]"),
    "modules": ("Sequence[str]", "list[str]"),
    "hosts": ("Sequence[str]", "list[str]"),
    "ports": ("Sequence[int]", "list[int]"),
    "env": ("Mapping[str, Word]", "list[str]"),
    "files": ("Mapping[str, str | bytes]", "dict[str, str]"),
    "values": ("Mapping[str, object]", "dict[str, object]"),
    "pool": ("Mapping[str, Sequence[Word | int]]", "dict[str, list[str]]"),
    "signal": ("str | int", "str"),
    "port": ('int | Literal["auto"]', "int | str"),
    "boolean": ("bool", "bool"),
    "number": ("float", "float"),
    "integer": ("int", "int"),
    "choice": ("Literal[{choices}]", "str"),
}

# The annotations are evaluated, because a TypedDict compiles each one that is left as a string.
_KEYWORDS_HEAD = '''"""The public keywords. None is the same as leaving a keyword out."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias, TypedDict

Word: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
'''

_SHAPES_HEAD = '''"""The arguments of each call, as they are given and after their check.

Import this under `TYPE_CHECKING`, since making so many classes would slow every start.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from runward._types import Word
'''


def _given(field: Field) -> str:
    choices = ", ".join(map(repr, field.choices))
    return f"{field.name}: {_TYPES[field.kind][0].format(choices=choices)} | None"


def _checked(field: Field) -> str:
    return f"{field.name}: {_TYPES[field.kind][1]}"


def _documented(field: Field) -> str:
    """The key, and beneath it the docstring that an editor shows."""
    text = [re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", each) for each in paragraphs(field)]
    if field.default not in (None, False):
        text[0] += f" The default is {field.shown_default}."
    escaped = (each.replace("\\", "\\\\") for each in text)
    wrapped = "\n\n".join(textwrap.fill(each, 90, break_on_hyphens=False) for each in escaped)
    end = "\n" if "\n" in wrapped else ""
    return f'{_given(field)}\n"""{wrapped}{end}"""'


def _class(
    name: str, table: Mapping[str, Field], key: Callable[[Field], str], bases: str = "TypedDict"
) -> str:
    body = textwrap.indent("\n".join(map(key, table.values())), "    ")
    return f"class {name}({bases}, total=False):\n{body}\n"


def _keywords() -> list[str]:
    shared = fields.BATCH_DEFAULTS | fields.PLACEMENT
    only_of_runs = {name: field for name, field in fields.RUN.items() if name not in shared}
    return [
        _class("_SharedFields", shared, _documented),
        _class("RunFields", only_of_runs, _documented, "_SharedFields"),
        _class("BatchFields", fields.BATCH_OPTIONS, _documented, "_SharedFields"),
        _class("RetryFields", fields.table(fields.ONLY_TASKS) | fields.RETUNE, _documented),
        _class("Until", fields.UNTIL, _documented),
        _class("Reading", fields.VIEWING, _documented),
        _class("Polling", fields.table(fields.WAIT), _documented, "Until, Reading"),
    ]


def _shapes() -> list[str]:
    spec = fields.TASK | fields.table(fields.SESSION) | fields.SERVICE
    classes = [
        _class("CheckedSpec", spec, _checked),
        _class("CheckedBatchOptions", fields.BATCH_OPTIONS, _checked),
    ]
    for name, table in vars(fields).items():
        if isinstance(table, fields.Arguments):
            name = name.title().replace("_", "")
            classes += [_class(name, table, _given), _class(f"Checked{name}", table, _checked)]
    return classes


def files() -> dict[str, str]:
    modules = {
        "python/runward/_types.py": [_KEYWORDS_HEAD, *_keywords()],
        "python/runward/_model/shapes.py": [_SHAPES_HEAD, *_shapes()],
    }
    return {path: output.python(path, "\n".join(parts), _SOURCE) for path, parts in modules.items()}
