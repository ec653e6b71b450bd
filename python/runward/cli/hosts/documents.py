"""A file of somebody else's settings: reading its values, and rewriting only those that change."""

from __future__ import annotations

import codecs
import contextlib
import hashlib
import json
import os
import re
import stat
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from runward import _native
from runward._base.errors import ConflictError, InvalidArgumentError, StorageError

Table = dict[str, Any]
Keys = tuple[str, ...]

#: Stands for the value of a key that a table does not have.
ABSENT: Any = object()
#: The one key of a shell's start-up file.
LINES = "lines"
#: A larger file was written by a program, in a layout that an edit keeps.
_LAYOUT_BYTES = 65_536
_UNTOUCHED = "No file was changed."


class _Syntax(NamedTuple):
    name: str
    parse: Callable[[str], Any]
    #: Gives the text with one value set, or removed if it is `ABSENT`.
    edit: Callable[[str, Keys, Any], str]


def _edit_json(text: str, keys: Keys, value: Any) -> str:
    if isinstance(value, dict) and value:
        # One key at a time, because a whole object would arrive with its keys sorted.
        text = _edit_json(text, keys, {})
        for key, inner in value.items():
            text = _edit_json(text, (*keys, key), inner)
        return text

    encoded = None if value is ABSENT else json.dumps(value)
    return _native.edit_jsonc(text, list(keys[:-1]), keys[-1], encoded)


def _edit_toml(text: str, keys: Keys, value: Any) -> str:
    import tomlkit

    document = tomlkit.parse(text)
    table: Any = document
    for key in keys[:-1]:
        table = table[key]

    if value is ABSENT:
        del table[keys[-1]]
    else:
        table[keys[-1]] = value
    return document.as_string()


def _parse_lines(text: str) -> Table:
    return {LINES: text.removesuffix("\n").split("\n")} if text else {}


def _edit_lines(text: str, keys: Keys, lines: Any) -> str:
    return "" if lines is ABSENT else "".join(f"{line}\n" for line in lines)


_JSON = _Syntax("JSON", lambda text: json.loads(_native.read_jsonc(text)), _edit_json)
_TOML = _Syntax("TOML", tomllib.loads, _edit_toml)
_SCRIPT = _Syntax("text", _parse_lines, _edit_lines)
_SYNTAXES = {".json": _JSON, ".jsonc": _JSON, ".toml": _TOML}


class Document:
    """Change `values`, and `render` gives the file with all else as it was."""

    def __init__(self, path: str) -> None:
        self.path = path
        #: None if there is no such file.
        self.content = _read(path)
        self._syntax = _SYNTAXES.get(os.path.splitext(path)[1], _SCRIPT)
        self._errors = "surrogateescape" if self._syntax is _SCRIPT else "strict"
        self.values = self._parse()

    def _text(self) -> str:
        return (self.content or b"").decode("utf-8-sig", self._errors)

    def _parse(self) -> Table:
        hint = f"Mend it, or save it as UTF-8, and try again. {_UNTOUCHED}"
        try:
            values = self._syntax.parse(self._text())
        except (ValueError, RecursionError) as error:
            problem = f"{self.path} cannot be read as {self._syntax.name}: {error}"
            raise InvalidArgumentError(problem, hint) from None
        if not isinstance(values, dict):
            raise InvalidArgumentError(f"{self.path} must hold a JSON object", hint)
        return values

    def get(self, *keys: str, default: Any = ABSENT) -> Any:
        """With a `default`, a value of any other type is a mistake in the file."""
        value: Any = self.values
        for depth, key in enumerate(keys):
            if not isinstance(value, dict):
                raise self._mistake(keys[:depth], dict)
            if key not in value:
                return default
            value = value[key]

        if default is not ABSENT and not isinstance(value, type(default)):
            raise self._mistake(keys, type(default))
        return value

    def _mistake(self, keys: Keys, wanted: type) -> InvalidArgumentError:
        kind = {dict: "a table of keys", list: "a list", str: "text", bool: "true or false"}[wanted]
        hint = f"Mend it and try again. {_UNTOUCHED}"
        return InvalidArgumentError(f"{self.path}: {'.'.join(keys)} must be {kind}", hint)

    def differences(self) -> list[tuple[Keys, Any]]:
        """Each key whose value is not the file's, with the new value."""
        return list(_differences(self._parse(), self.values, ()))

    def render(self) -> bytes:
        text = self._text()
        has_crlf = self._syntax is not _SCRIPT and 0 < text.count("\n") == text.count("\r\n")
        try:
            for keys, value in self.differences():
                text = self._syntax.edit(text, keys, value)
            if has_crlf:
                text = text.replace("\r\n", "\n").replace("\n", "\r\n")
            is_right = not any(_differences(self._syntax.parse(text), self.values, ()))
        except (ValueError, LookupError):
            is_right = False

        if not is_right:
            hint = "If it has a key twice, or a table in several parts, make them one."
            problem = f"{self.path} cannot be edited without changing what else it means"
            raise InvalidArgumentError(problem, f"{hint} {_UNTOUCHED}")
        has_mark = (self.content or b"").startswith(codecs.BOM_UTF8)
        return text.encode("utf-8-sig" if has_mark else "utf-8", self._errors)

    def layout(self) -> list[str] | None:
        """Where the file has spaces and commas, and a digest. Its text may be secret."""
        if self.content is None or len(self.content) > _LAYOUT_BYTES:
            return None
        mask = re.sub(rb"[^\s,]", b"x", self.content)
        return [mask.decode(), hashlib.sha256(self.content).hexdigest()]

    def render_in(self, layout: list[str] | None) -> bytes:
        """Gives the very file that had this layout, if only spaces and commas would differ.

        Adding a key spreads a one-line object over several lines, which removing it does not undo.
        """
        content = self.render()
        if layout is None:
            return content

        mask, digest = layout
        ink = iter(re.sub(rb"[\s,]", b"", content))
        earlier = bytes(next(ink, 0) if mark == "x" else ord(mark) for mark in mask)
        if next(ink, None) is not None or hashlib.sha256(earlier).hexdigest() != digest:
            return content
        # The user may have changed a space or a comma inside a value.
        values = self._syntax.parse(earlier.decode("utf-8-sig", self._errors))
        return content if any(_differences(values, self.values, ())) else earlier

    def require_writable(self) -> None:
        """Somebody may manage the file with another tool, which marks it read-only."""
        path = os.path.realpath(self.path)
        folder = os.path.dirname(path)
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)

        is_marked = self.content is not None and not os.stat(path).st_mode & stat.S_IWUSR
        if is_marked or not os.access(folder, os.W_OK):
            hint = "Make it writable, or copy in what --dry-run prints."
            raise StorageError(f"{path} is read-only", f"{hint} {_UNTOUCHED}")

    def require_unchanged(self) -> None:
        if _read(self.path) != self.content:
            raise ConflictError(f"another program has just changed {self.path}", "Try again.")


def _differences(old: Table, new: Table, parents: Keys) -> Iterator[tuple[Keys, Any]]:
    for key in old | new:
        before, after = old.get(key, ABSENT), new.get(key, ABSENT)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _differences(before, after, (*parents, key))
        # By their text, since TOML's nan does not equal itself.
        elif repr(before) != repr(after):
            yield (*parents, key), after


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None


def save(path: str, content: bytes, new_mode: int = 0o600) -> None:
    """Replaces the file in one step. It keeps its mode, its owner, and any link to it."""
    path = os.path.realpath(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    old = os.stat(path) if os.path.exists(path) else None
    if old and old.st_nlink > 1:
        _overwrite(path, content)
        return

    descriptor, draft = tempfile.mkstemp(prefix=".runward-", dir=os.path.dirname(path))
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            if old:
                with contextlib.suppress(PermissionError):
                    os.fchown(descriptor, old.st_uid, old.st_gid)
            os.fchmod(descriptor, stat.S_IMODE(old.st_mode) if old else new_mode)
            os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def holds(path: str, text: str) -> bool:
    return _read(path) == os.fsencode(text)


def save_script(path: str, text: str) -> None:
    if not holds(path, text):
        save(path, os.fsencode(text), 0o755 if text.startswith("#!") else 0o644)


def _overwrite(path: str, content: bytes) -> None:
    """For a file that has hard links, from which a rename would part it."""
    with open(path, "r+b") as file:
        # It grows by blank lines first, so that a full disk leaves it whole.
        growth = len(content) - file.seek(0, os.SEEK_END)
        file.write(b"\n" * growth)
        file.flush()

        file.seek(0)
        file.write(content)
        file.truncate()
        os.fsync(file.fileno())
