"""`runward doctor`."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from typing import Literal, NoReturn

import click

from runward import _native
from runward._base.errors import Error
from runward._base.files import make_directory
from runward._base.ops import run_blocking
from runward._client.routing import Client, Ref
from runward._client.runs import start_run
from runward._client.stopping import stop_work
from runward._client.waiting import wait_for
from runward._model.results import Outcome, TargetInfo
from runward._targets.settings import load_settings, resolve_home
from runward.cli import common
from runward.cli.hosts.known import judge_hosts
from runward.cli.render import wording
from runward.cli.render.conditions import Finding, judge
from runward.cli.targets import ask_targets, capabilities, target_option

_LITTLE_ROOM_BYTES = 256 << 20
_TRIAL_S = 20


@click.command()
@target_option
@common.json_option
def doctor(target: str | None, as_json: bool) -> NoReturn:
    """Check this installation, its machine, its stored work, its targets and agents' hosts.

    It starts and stops a real process tree, and leaves no record of it. The exit code is 1 if
    there is a problem.
    """
    home = resolve_home(None)
    targets: list[TargetInfo] = []

    def check_targets(home: str) -> Iterator[Finding]:
        targets.extend(ask_targets(target))
        return map(_judge_target, targets)

    checks: dict[str, Callable[[str], Iterator[Finding]]] = {
        "state": _check_state,
        "settings": _check_settings,
        "host": _check_host,
        "supervision": _check_supervision,
        "targets": check_targets,
        "agents": lambda home: judge_hosts(),
    }
    system = f"Python {platform.python_version()}, {platform.system()} {platform.release()}"
    findings = [Finding("version", "ok", f"runward {_native.VERSION}, {system}")]
    for name, check in checks.items():
        try:
            findings.extend(check(home))
        except Error as error:
            # A mistake in the settings trips every check that reads them.
            if all(finding.detail != str(error) for finding in findings):
                findings.append(Finding(name, "problem", str(error)))
        except OSError as error:
            hint = "Set RUNWARD_HOME to a directory that you can write to."
            findings.append(Finding(name, "problem", f"{error}. {hint}"))
    is_well = all(finding.level != "problem" for finding in findings)
    if as_json:
        common.print_json(
            {
                "ok": is_well,
                "version": _native.VERSION,
                "home": home,
                "checks": [finding._asdict() for finding in findings],
                "targets": [each.to_json() for each in targets],
            }
        )
    else:
        width = max(len(finding.check) for finding in findings)
        for finding in findings:
            common.print_paragraph(f"{finding.level:<9}{finding.check:<{width}}  ", finding.detail)
    raise SystemExit(0 if is_well else 1)


def _check_state(home: str) -> Iterator[Finding]:
    make_directory(home)
    free = shutil.disk_usage(home).free
    level: Literal["ok", "warning"] = "ok" if free >= _LITTLE_ROOM_BYTES else "warning"
    yield Finding("state", level, f"{home}, with {wording.size(free)} free")
    if os.stat(home).st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        yield Finding("state", "warning", "others can write to it: `chmod 700` it")


def _check_settings(home: str) -> Iterator[Finding]:
    # Only `runward mcp` reads these tables, and `runward --help` should not pay for them.
    from runward._guard.policy import read_policy
    from runward.mcp.http.settings import read_http_settings
    from runward.mcp.settings import load_mcp_settings

    settings = load_settings(home)
    read_policy(settings)
    read_http_settings(settings)
    load_mcp_settings(home)
    absent = "" if os.path.exists(settings.path) else " is absent, and none is needed"
    yield Finding("settings", "ok", settings.path + absent)


def _check_host(home: str) -> Iterator[Finding]:
    if not os.path.isdir(home):
        return
    with contextlib.closing(Client(home)) as client:
        yield from judge(client.registry.local.diagnose())


def _check_supervision(home: str) -> Iterator[Finding]:
    if not os.path.isdir(home):
        return
    # Inside the state directory, since its filesystem is part of what is being tried.
    with (
        tempfile.TemporaryDirectory(
            prefix="doctor-", dir=home, ignore_cleanup_errors=True
        ) as trial,
        contextlib.closing(Client(trial)) as client,
    ):
        tree = f"sleep {_TRIAL_S} & echo ready; wait"
        fields = {"command": tree, "cwd": "/", "lifetime": "owner", "env": {"PATH": os.defpath}}
        ref = Ref.of(run_blocking(start_run(client, fields)))
        run_blocking(wait_for(client, ref, {"wait_s": _TRIAL_S, "until_output": "ready"}))
        run = run_blocking(stop_work(client, ref, {})).status
    if run.outcome is not Outcome.STOPPED:
        yield Finding(
            "supervision", "problem", f"a trial run did not stop: {run.describe_ending()}"
        )
    elif run.tree_clean:
        yield Finding("supervision", "ok", "started a tree, stopped it, and proved it empty")
    else:
        detail = "a stop reaches only a program's process group here, and cannot prove it empty"
        yield Finding("supervision", "warning", detail)
    if _native.is_supervised():
        detail = "this command is inside a run: whatever it starts ends with that run"
        yield Finding("supervision", "warning", detail)


def _judge_target(target: TargetInfo) -> Finding:
    check = f"target {target.name}"
    if not target.reachable:
        return Finding(check, "problem", target.error or "it is unreachable")
    detail = f"{target.kind}, reachable, runward {target.version}"
    is_same = target.version == _native.VERSION
    if not is_same:
        detail += f" (this is {_native.VERSION})"
    detail += f"; can: {capabilities(target, True)}"
    if lacking := capabilities(target, False):
        detail += f"; cannot: {lacking}"
    return Finding(check, "ok" if is_same else "warning", detail)
