"""Writes `runward/aio.py`, the API for asyncio, from `runward/_api.py`.

The rules are few, so that a method of `_api.py` may have any body:

- A public method becomes a coroutine, as does any other that waits. A property does not.
- `run_blocking(op)` becomes `await run_async(op)`.
- A call of such a method on `self` is awaited. In a docstring's example, a call of it on any
  object is awaited, and `with` and `for` become `async with` and `async for` where they must.
- `Iterator` becomes `AsyncIterator`, and `yield from` becomes a loop.

They are applied as edits to the text, so comments and docstrings stay as they were written.
"""

import ast
import doctest
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from generate import output

SOURCE = "python/runward/_api.py"
RESULT = "python/runward/aio.py"

HEADER = '''\
"""The API for asyncio. It has the same classes and methods as `runward`.

A wait sleeps on descriptors in the event loop, and takes no thread. Cancelling a wait leaves the
work alone, except that cancelling `Supervisor.run` stops its run. A start that is cancelled may
still have started its run, which `Supervisor.list` then shows.

The examples use `await` at the top level, as `python -m asyncio` allows. In them, `sup` is an
open `Supervisor`.
"""
'''
LOOPS = (ast.For, ast.comprehension)
RENAMED = {
    r"\bIterator\b": "AsyncIterator",
    r"\b__(enter|exit)__\b": r"__a\1__",
    r"\brunward\.(Supervisor|Run|Batch|Stack)\b": r"runward.aio.\1",
    r"`with\b": "`async with",
    r"\brunward\._base\.ops import run_blocking$": "runward._base.async_driver import run_async",
    r"\brun_blocking\(": "run_async(",
}


class Edit(NamedTuple):
    """Puts `text` in place of `length` bytes at a position that `ast` gave."""

    line: int
    column: int
    text: str
    length: int = 0


def before(node: ast.expr | ast.stmt, text: str, length: int = 0) -> Edit:
    return Edit(node.lineno, node.col_offset, text, length)


def after(node: ast.expr, text: str) -> Edit:
    assert node.end_lineno is not None and node.end_col_offset is not None
    return Edit(node.end_lineno, node.end_col_offset, text)


def edited(source: str, edits: Iterable[Edit]) -> str:
    """Edits at the same position stand in the order given."""
    lines = source.encode().splitlines(keepends=True)
    in_order = sorted(edits, key=lambda edit: (edit.line, edit.column))
    for line, column, text, length in reversed(in_order):
        old = lines[line - 1]
        lines[line - 1] = old[:column] + text.encode() + old[column + length :]
    return b"".join(lines).decode()


def awaits(tree: ast.AST, is_awaited: Callable[[ast.AST], bool]) -> Iterator[Edit]:
    for parent in ast.walk(tree):
        for node in ast.iter_child_nodes(parent):
            if not isinstance(node, ast.Call) or not is_awaited(node):
                continue
            if isinstance(parent, ast.Attribute | ast.Subscript) and parent.value is node:
                yield from (before(node, "(await "), after(node, ")"))
            else:
                yield before(node, "await ")


def callee(node: ast.AST) -> str:
    """What is called, as it is written, or nothing if this is not a call."""
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def is_async(method: ast.FunctionDef) -> bool:
    if method.name.startswith("_") and method.name not in ("__enter__", "__exit__"):
        return any(callee(node) == "run_blocking" for node in ast.walk(method))
    return "property" not in map(ast.unparse, method.decorator_list)


def is_generator(method: ast.FunctionDef) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(method))


def async_methods(tree: ast.AST) -> list[ast.FunctionDef]:
    classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    members = (member for each in classes for member in each.body)
    return [each for each in members if isinstance(each, ast.FunctionDef) and is_async(each)]


def class_edits(definition: ast.ClassDef) -> Iterator[Edit]:
    methods = async_methods(definition)
    awaited = {"run_blocking", *(f"self.{it.name}" for it in methods if not is_generator(it))}

    # To a type checker, an `async def` with no `yield` is a coroutine. So an overload of a
    # generator stays as it is.
    generators = {method.name for method in methods if is_generator(method)}
    marked = [it for it in methods if is_generator(it) or it.name not in generators]

    yield from (before(method, "async ") for method in marked)
    yield from awaits(definition, lambda call: callee(call) in awaited)
    for node in ast.walk(definition):
        if isinstance(node, ast.YieldFrom):
            yield before(node, "for each in", len("yield from"))
            yield after(node, ": yield each")


def example_edits(example: str, methods: list[ast.FunctionDef]) -> Iterator[Edit]:
    """An example has no types to go by, so a method is known by its name alone."""
    generators = tuple(f".{it.name}" for it in methods if is_generator(it))
    coroutines = tuple({f".{it.name}" for it in methods}.difference(generators))
    tree = ast.parse(example)

    yield from awaits(tree, lambda call: callee(call).endswith(coroutines))
    for node in ast.walk(tree):
        if isinstance(node, ast.With):
            yield before(node, "async ")
        if isinstance(node, LOOPS) and callee(node.iter).endswith(generators):
            yield Edit(node.target.lineno, node.target.col_offset - len("for "), "async ")


def docstring_edits(source: str, methods: list[ast.FunctionDef]) -> Iterator[Edit]:
    """The edits of each example, moved to where its lines stand in the file."""
    # doctest would take a docstring's closing quotes for a line of output.
    without_quotes = re.sub(r'^ *"""$', "", source, flags=re.M)
    for example in doctest.DocTestParser().get_examples(without_quotes):
        margin = example.indent + len(">>> ")
        for edit in example_edits(example.source, methods):
            yield edit._replace(line=example.lineno + edit.line, column=margin + edit.column)


def made_async(source: str) -> str:
    tree = ast.parse(source)
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    edits = [edit for definition in classes for edit in class_edits(definition)]
    edits += docstring_edits(source, async_methods(tree))
    edits.append(Edit(classes[0].lineno, 0, f"__all__ = {sorted(it.name for it in classes)}\n"))

    module_docstring = tree.body[0]
    text = "\n".join(edited(source, edits).split("\n")[module_docstring.end_lineno :])
    for pattern, replacement in RENAMED.items():
        text = re.sub(pattern, replacement, text, flags=re.M)
    return HEADER + text


def files() -> dict[str, str]:
    text = made_async((output.ROOT / SOURCE).read_text("utf-8"))
    return {RESULT: output.python(RESULT, text, SOURCE)}
