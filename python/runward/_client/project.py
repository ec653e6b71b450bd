"""A project: the checkout that a directory belongs to, and the workspace that is its own."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from runward._model.requests import resolve_directory
from runward._native import sha256

#: In order of preference, where a directory has several.
STACK_FILES = ("runward.toml", "Procfile.dev", "Procfile")


class Project(NamedTuple):
    #: A real path.
    root: str
    stack_file: str | None = None
    #: The caller chose the stack file.
    is_named_file: bool = False

    @property
    def workspace(self) -> str:
        """The directory's name, for people, and a digest of its path, to tell checkouts apart."""
        label = re.sub(r"[^A-Za-z0-9_.-]+", "-", os.path.basename(self.root))[:32].strip(".-")
        digest = sha256(os.fsencode(self.root))[:8]
        return f"{label or 'project'}-{digest}"


def find_project(directory: str | os.PathLike[str] | None = None) -> Project:
    """The nearest directory with a stack file, else the git worktree, else `directory` itself.

    The search ends at a worktree's top, so one that lies inside another checkout stays apart.
    """
    start = resolve_directory(None if directory is None else os.fspath(directory))
    for candidate in _upwards(start):
        for name in STACK_FILES:
            if os.path.isfile(stack_file := os.path.join(candidate, name)):
                return Project(candidate, stack_file)
        # In a linked worktree or a submodule it is a file.
        if os.path.exists(os.path.join(candidate, ".git")):
            return Project(candidate)
    return Project(start)


def project_of_file(directory: str | None, file: str) -> Project:
    """The project of a stack file whose path is given from `directory`."""
    start = resolve_directory(directory)
    folder, name = os.path.split(os.path.expanduser(file))
    folder = resolve_directory(folder, start)

    project = find_project(folder)
    is_marked = project.stack_file or os.path.exists(os.path.join(project.root, ".git"))
    if not is_marked and start in _upwards(folder):
        project = find_project(start)
    return Project(project.root, os.path.join(folder, name), is_named_file=True)


def _upwards(directory: str) -> Iterator[str]:
    yield directory
    while (parent := os.path.dirname(directory)) != directory:
        yield parent
        directory = parent
