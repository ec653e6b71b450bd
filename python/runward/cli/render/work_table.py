"""Runs and batches as the rows of a table, for `ps` and `top`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from datetime import UTC, datetime

from runward._model.results import BatchStatus, State, Status
from runward.cli import common
from runward.cli.render import wording

#: On a screen that is too narrow, these go first, in this order.
_DISPENSABLE = ("DIRECTORY", "AGE", "TIME", "COMMAND", "MEMORY")
#: At a terminal. What ends a name tells it from its neighbours, so the middle is cut.
_MAX_WIDTHS = {"NAME": 16, "HOST": 12, "WORKSPACE": 18, "TARGET": 12, "PORTS": 12}
_LEAST_COMMAND = 12


def phase(status: Status | BatchStatus) -> str:
    """Like `wording.brief`, with what a service is waiting for."""
    if isinstance(status, Status):
        if status.awaits_change:
            return "failed, watching" if status.error else "watching"
        if status.restart_at:
            return "restarting"
        if status.state is State.RUNNING and status.ready is not None:
            return "ready" if status.ready else "not ready" if status.error else "starting"
    return wording.brief(status)


def elapsed(status: Status | BatchStatus) -> str:
    began = status.started_at if isinstance(status, Status) else status.created_at
    if began is None or (status.outcome and not status.ended_at):
        return "-"
    return wording.duration(((status.ended_at or datetime.now(UTC)) - began).total_seconds())


def command(status: Status | BatchStatus) -> str:
    line = status.command_line if isinstance(status, Status) else status.command
    # Work that cannot be read has no command, and the reason as its error.
    return line or (f"({status.error})" if status.error else "")


def host(status: Status | BatchStatus) -> str:
    """The agent's host that a shell's command came from."""
    return getattr(status, "shell_host", None) or "-"


def ports(status: Status | BatchStatus) -> str:
    return ",".join(map(str, getattr(status, "ports", None) or ())) or "-"


def memory(status: Status | BatchStatus) -> str:
    """One word, such as 48M."""
    if not isinstance(status, Status) or status.rss_bytes is None:
        return "-"
    mebibytes = status.rss_bytes / 2**20
    if mebibytes >= 999.5:
        return f"{mebibytes / 1024:.1f}G"
    return f"{mebibytes:.0f}M" if mebibytes >= 9.95 else f"{mebibytes:.1f}M"


def last_line(status: Status | BatchStatus) -> str:
    return getattr(status, "last_line", None) or ""


def _directory(status: Status | BatchStatus) -> str:
    path, home = status.cwd or "-", os.path.expanduser("~")
    if not sys.stdout.isatty():
        return path
    if status.target == "local" and f"{path}/".startswith(f"{home}/"):
        path = f"~{path[len(home) :]}"
    return path if len(path) <= 20 else f"…{path[-19:]}"


def print_work(work: Sequence[Status | BatchStatus], workspaces: bool, targets: bool) -> None:
    now = datetime.now(UTC)
    columns = {
        "ID": [each.id for each in work],
        "NAME": [getattr(each, "name", None) or "-" for each in work],
        "HOST": [host(each) for each in work],
        "WORKSPACE": [each.workspace for each in work],
        "TARGET": [each.target for each in work],
        "STATUS": [phase(each) for each in work],
        "AGE": [wording.duration((now - each.created_at).total_seconds()) for each in work],
        "TIME": [elapsed(each) for each in work],
        "PORTS": [ports(each) for each in work],
        "MEMORY": [memory(each) for each in work],
        "DIRECTORY": [_directory(each) for each in work],
        "COMMAND": [command(each) for each in work],
    }
    unused = [name for name in ("NAME", "HOST", "PORTS", "MEMORY") if set(columns[name]) <= {"-"}]
    unused += [name for name, on in (("WORKSPACE", workspaces), ("TARGET", targets)) if not on]
    columns = {name: cells for name, cells in columns.items() if name not in unused}
    last_lines = [last_line(each) for each in work]
    if sys.stdout.isatty():
        _print_on_screen(columns, last_lines)
        return

    if any(last_lines):
        columns["LAST LINE"] = last_lines
    elif "PORTS" not in columns:
        # A script that reads a list of quiet commands finds each in its usual column.
        columns.pop("MEMORY", None)
    common.print_table(list(columns), list(zip(*columns.values(), strict=True)))


def _print_on_screen(columns: dict[str, list[str]], last_lines: Sequence[str]) -> None:
    """Each last line goes beneath its row."""
    from rich.cells import cell_len, set_cell_size

    screen = os.get_terminal_size().columns or 80
    table = {
        name: [name, *(_cut_middle(common.visible(cell), _MAX_WIDTHS.get(name)) for cell in cells)]
        for name, cells in columns.items()
    }
    widths = {name: max(map(cell_len, cells)) for name, cells in table.items()}
    widths["COMMAND"] = min(widths["COMMAND"], _LEAST_COMMAND)
    for name in _DISPENSABLE:
        if sum(widths.values()) + 2 * (len(widths) - 1) > screen:
            widths.pop(name, None)

    def fitted(line: str) -> str:
        return line if cell_len(line) <= screen else set_cell_size(line, screen - 1) + "…"

    for row, beneath in enumerate(["", *last_lines]):
        *cells, last = (table[name][row] for name in widths)
        print(fitted("  ".join([*map(set_cell_size, cells, widths.values()), last]).rstrip()))
        if beneath:
            print(fitted(f"  └ {common.visible(beneath)}"))


def _cut_middle(text: str, width: int | None) -> str:
    if width is None or len(text) <= width:
        return text
    return f"{text[: width // 2]}…{text[-((width - 1) // 2) :]}"
