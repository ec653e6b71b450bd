"""`runward events`."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import time
from datetime import datetime

import click

from runward._base.ops import Json, run_blocking
from runward._client.details import with_details
from runward._client.events import Event, Feed
from runward._client.routing import Client
from runward._model.fields import TALLIES, UNFINISHED, WORKSPACE, table
from runward._model.results import BatchStatus, State, Status
from runward.cli import common, flags
from runward.cli.render import wording

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_OF_EVERY_EVENT = ("run_id", "batch_id", "name", "workspace", "attempt", "round", "total", "port")
_OF_AN_ENDING = (
    "outcome", "success", "exit_code", "signal", "error", "duration_s", "tree_clean", "restart_at",
    "awaits_change", "leftovers_run_id", "last_line", *(set(TALLIES) - set(UNFINISHED)),
)  # fmt: skip
_OWN_FIELDS = {"started": ("pid", "cwd", "leftovers_of", "changed"), "ready": ("pid",)}


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Go on printing events as they happen.")
@click.option(
    "--since",
    metavar="WHEN",
    help="A span such as 10m, or an ISO 8601 time. Default 1d, or with --follow, now.",
)
@flags.options(table(WORKSPACE), workspace="Only this workspace (default all).")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
def events(follow: bool, since: str | None, workspace: str | None, as_json: bool) -> None:
    """Print a line for each start, readiness, restart and ending.

    It covers the runs and batches of every workspace on this machine. With --follow it misses
    none from the moment that it was started, however short the run.
    """
    begin = _own_start() if follow and since is None else _parse_time(since or "1d")
    common.allow_many_descriptors()
    with (
        common.open_client(workspace) as client,
        contextlib.closing(Feed(client, begin, follow=follow)) as feed,
    ):
        while True:
            news = run_blocking(feed.next())
            for warning in news.warnings:
                common.note(f"no events can be told of one item: {warning}")
            for event in _with_last_lines(client, news.events):
                print(json.dumps(_as_json(event)) if as_json else _as_line(event))
            sys.stdout.flush()
            if not follow:
                return


def _own_start() -> float:
    """So that a script need not wait for Python to load before it starts its work."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/self/stat", "rb") as stat:
            ticks = int(stat.read().rpartition(b")")[2].split()[19])
            booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
            return booted + ticks / os.sysconf("SC_CLK_TCK")
    return time.time()


def _parse_time(text: str) -> float:
    if span := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([smhd]?)", text):
        return time.time() - float(span[1]) * _UNITS[span[2]]
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        hint = "Give a span such as 90s, 10m, 2h or 7d, or a time such as 2026-01-31T09:00."
        raise click.BadParameter(f"{text!r} is no time. {hint}", param_hint="--since") from None


def _with_last_lines(client: Client, events: list[Event]) -> list[Event]:
    """Only for a final ending, since after a restart the last line may be the next attempt's."""
    ended = [event.status for event in events if event.kind == "ended"]
    detailed = iter(run_blocking(with_details(client, ended, finished_too=True)))
    return [
        event._replace(status=next(detailed)) if event.kind == "ended" else event
        for event in events
    ]


def _command(status: Status | BatchStatus) -> str:
    return status.command_line if isinstance(status, Status) else status.command


def _as_json(event: Event) -> Json:
    wanted = {*_OF_EVERY_EVENT, *_OWN_FIELDS.get(event.kind, _OF_AN_ENDING), "warnings"}
    fields = {name: value for name, value in event.status.to_json().items() if name in wanted}
    at = event.at.isoformat(timespec="microseconds").replace("+00:00", "Z")
    return {"event": event.kind, "at": at, **fields, "command": _command(event.status)}


def _as_line(event: Event) -> str:
    status = event.status
    name = status.name if isinstance(status, Status) else None
    label = f"{status.workspace}/{name}" if name else status.workspace
    time_of_day = event.at.astimezone().strftime("%Y-%m-%d %H:%M:%S.%f")[:-3]
    told = "  ".join([_describe(event), *status.warnings])
    return common.visible(f"{time_of_day}  {event.kind:10}  {status.id}  {label}  {told}".rstrip())


def _describe(event: Event) -> str:
    status = event.status
    if isinstance(status, BatchStatus):
        if event.kind == "ended":
            return wording.sentence(status).removeprefix(f"{status.id} ")
        again = f"round {status.round}, " if status.round > 1 else ""
        return f"{again}{wording.counted(status.total, 'task')}: {status.command}"

    if event.kind == "ready":
        return f"port {status.port}" if status.port else ""
    if status.state is not State.FINISHED:
        again = f"attempt {status.attempt}: " if status.attempt > 1 else ""
        return again + status.command_line
    if event.kind == "restarting":
        waits = "; waiting for a change" if status.awaits_change else ""
        return f"attempt {status.attempt} {status.describe_ending()}{waits}"
    # Giving up has the last line in its reason already.
    if status.success or not status.last_line or status.last_line in (status.error or ""):
        return status.describe_ending()
    return f"{status.describe_ending()}: {status.last_line}"
