"""The changes of one set-up: gathered, shown, made, and later taken back by their receipt."""

from __future__ import annotations

import contextlib
import copy
import json
import os
from collections.abc import Iterator
from typing import Any, NotRequired, TypedDict

from runward.cli.hosts.documents import ABSENT, LINES, Document, Keys, holds, save, save_script

RECEIPT = "receipt.json"
#: The name of our entry among a host's MCP servers.
SERVER = "runward"


class _Change(TypedDict):
    """Either `value` was set, in place of any `replaced`, or `item` was added to a list."""

    file: str
    keys: list[str]
    value: NotRequired[Any]
    replaced: NotRequired[Any]
    item: NotRequired[str]


class Draft:
    """It begins as the removal of any earlier set-up. Nothing is written before `commit`."""

    def __init__(self, folder: str) -> None:
        #: Holds this set-up's scripts and its receipt.
        self.folder = folder
        #: What the user should know, besides the changes.
        self.notes: list[str] = []
        self._documents: dict[str, Document] = {}
        self._changes: list[_Change] = []
        self._scripts: dict[str, str] = {}

        self._receipt = Document(os.path.join(folder, RECEIPT))
        self._old_scripts: list[str] = self._receipt.get("scripts", default=[])
        #: What did not exist before: files, folders, and tables or lists as a file with keys.
        self._new_paths: list[str] = self._receipt.get("new_paths", default=[])
        self._new_containers: list[list[str]] = self._receipt.get("new_containers", default=[])
        #: Of each file, from before the first set-up.
        self._layouts: dict[str, list[str] | None] = self._receipt.get("layouts", default={})
        for change in reversed(self._receipt.get("changes", default=[])):
            self._revert(change)

    @property
    def was_set_up(self) -> bool:
        return self._receipt.content is not None

    def document(self, path: str) -> Document:
        if path not in self._documents:
            self._documents[path] = Document(path)
        return self._documents[path]

    def set(self, path: str, keys: Keys, value: Any) -> None:
        old = self.document(path).get(*keys)
        if old == value:
            return

        change: _Change = {"file": path, "keys": list(keys), "value": value}
        if old is not ABSENT:
            change["replaced"] = old
        self._changes.append(change)
        self._container(path, keys[:-1], {})[keys[-1]] = copy.deepcopy(value)

    def set_default(self, path: str, keys: Keys, value: Any) -> None:
        if self.document(path).get(*keys) is ABSENT:
            self.set(path, keys, value)

    def add(self, path: str, keys: Keys, item: str) -> None:
        """Adds to a list. An item that an earlier set-up added keeps its place."""
        if item in self.document(path).get(*keys, default=[]):
            return

        self._changes.append({"file": path, "keys": list(keys), "item": item})
        items = self._container(path, keys, [])
        stored = Document(path).get(*keys, default=[])
        items.insert(stored.index(item) if item in stored else len(items), item)

    def write(self, path: str, text: str) -> str:
        """Adds a file that is wholly ours. A relative path is in our folder."""
        path = os.path.join(self.folder, path)
        self._scripts[path] = text
        return path

    def _container(self, path: str, keys: Keys, empty: Any) -> Any:
        """The table or list at `keys`, which is made if it is absent."""
        if not keys:
            return self.document(path).values

        parent = self._container(path, keys[:-1], {})
        if keys[-1] not in parent:
            parent[keys[-1]] = empty
            if [path, *keys] not in self._new_containers:
                self._new_containers.append([path, *keys])
        return parent[keys[-1]]

    def _revert(self, change: _Change) -> None:
        """A value that the user has changed since is theirs, and stays."""
        *parents, key = change["keys"]
        table = self.document(change["file"]).get(*parents)
        if not isinstance(table, dict) or key not in table:
            return

        if "item" in change:
            if isinstance(table[key], list) and change["item"] in table[key]:
                table[key].remove(change["item"])
        elif table[key] == change["value"] and "replaced" in change:
            table[key] = change["replaced"]
        elif table[key] == change["value"]:
            del table[key]

    def _drop_new_containers(self) -> None:
        for path, *parents, key in sorted(self._new_containers, key=len, reverse=True):
            table = self.document(path).get(*parents)
            if not isinstance(table, dict) or key not in table:
                continue
            # A host adds keys of its own to a server's entry, and rejects one that has only those.
            if table[key] in ({}, []) or (key == SERVER and self._is_removal()):
                del table[key]

    def _is_removal(self) -> bool:
        return not self._scripts

    def _edited(self) -> list[Document]:
        self._drop_new_containers()
        return [document for document in self._documents.values() if document.differences()]

    def _stale_scripts(self) -> list[str]:
        return [it for it in self._old_scripts if it not in self._scripts and os.path.lexists(it)]

    def _fresh_scripts(self) -> list[str]:
        return [path for path, text in self._scripts.items() if not holds(path, text)]

    def describe(self) -> Iterator[str]:
        """A line for each file that would change, and under it a line for each value."""
        for document in self._edited():
            document.render()
            yield f"{'create' if document.content is None else 'edit'} {document.path}"
            stored = Document(document.path)
            for keys, value in document.differences():
                yield from (f"    {line}" for line in _spell(keys, stored.get(*keys), value))

        yield from (f"write {path}" for path in self._fresh_scripts())
        yield from (f"remove {path}" for path in self._stale_scripts())

    def commit(self) -> None:
        """Keeps an order in which a crash leaves no setting that names a missing script."""
        edits = [(it, it.render_in(self._layouts.get(it.path))) for it in self._edited()]
        for document, _ in edits:
            document.require_writable()
            self._layouts.setdefault(document.path, document.layout())

        if not self._is_removal():
            self._note_new_paths([*(document.path for document, _ in edits), *self._scripts])
            self._save_receipt()
        for path, text in self._scripts.items():
            save_script(path, text)

        for document, content in edits:
            document.require_unchanged()
            is_blank = b"".join(content.split()) in (b"", b"{}")
            if is_blank and document.path in self._new_paths:
                os.unlink(document.path)
            else:
                save(document.path, content)

        for path in self._stale_scripts():
            os.unlink(path)
        if self._is_removal() and self.was_set_up:
            os.unlink(self._receipt.path)
            self._remove_empty_folders()

    def _note_new_paths(self, paths: list[str]) -> None:
        for path in paths:
            while not os.path.lexists(path) and path not in self._new_paths:
                self._new_paths.append(path)
                path = os.path.dirname(path)

    def _save_receipt(self) -> None:
        receipt = {
            "changes": self._changes,
            "layouts": self._layouts,
            "new_containers": self._new_containers,
            "new_paths": self._new_paths,
            "scripts": sorted({*self._scripts, *self._stale_scripts()}),
        }
        save(self._receipt.path, json.dumps(receipt, indent=2, default=str).encode() + b"\n")

    def _remove_empty_folders(self) -> None:
        shared = os.path.dirname(self.folder)
        for path in sorted({*self._new_paths, self.folder, shared}, key=len, reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(path)


def _spell(keys: Keys, old: Any, new: Any) -> Iterator[str]:
    name = ".".join(keys)
    if keys == (LINES,):
        old, new = ([] if lines is ABSENT else lines for lines in (old, new))
        yield from (f"- {line}" for line in old if line not in new)
        yield from (f"+ {line}" for line in new if line not in old)
    elif new is ABSENT:
        yield f"- {name}"
    elif isinstance(new, dict):
        for key, value in new.items():
            yield from _spell((*keys, key), ABSENT, value)
    elif old is ABSENT:
        yield f"+ {name} = {_literal(new)}"
    else:
        yield f"~ {name} = {_literal(new)}, in place of {_literal(old)}"


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
