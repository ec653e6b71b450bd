"""Looking for a secret in what runward has stored."""

import contextlib

from support.state import stored_paths


def files_with(secret, *directories):
    """Files and directories may vanish meanwhile, as a keeper's do when it exits."""
    found = []
    for path in (path for directory in directories for path in stored_paths(directory)):
        with contextlib.suppress(FileNotFoundError):
            found += [path] if path.is_file() and secret in path.read_bytes() else []
    return found
