"""Looking through a state directory, whose files may vanish meanwhile as a keeper exits."""

import contextlib
import os
from pathlib import Path


def stored_paths(home, pattern="*"):
    """Unlike `rglob`, `os.walk` passes over a directory that has vanished."""
    paths = (Path(top, name) for top, folders, files in os.walk(home) for name in folders + files)
    return [path for path in paths if path.match(pattern)]


def stored_bytes(home):
    total = 0
    for path in stored_paths(home):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total
