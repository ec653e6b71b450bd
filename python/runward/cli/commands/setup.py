"""`runward setup` and `runward host`."""

from __future__ import annotations

import hashlib
import os
from typing import Any, NoReturn

import click

from runward._base.files import make_directory
from runward._client.project import Project, find_project
from runward._model.fields import RUN
from runward._targets.settings import resolve_home
from runward.cli import common, flags
from runward.cli.hosts.documents import save_script
from runward.cli.hosts.draft import Draft
from runward.cli.hosts.host import Host, Request, installed, require_plain, route_any, route_for
from runward.cli.hosts.known import HOSTS, host_of

_LIMITS = {name: RUN[name] for name in ("max_memory_mb", "max_processes")}
_ASKS = (
    "Its own rules still judge its shell. It asks before a tool of runward's starts or stops work."
)
_limit_options = flags.options(
    _LIMITS,
    max_memory_mb="Memory limit for each command, MiB.",
    max_processes="Processes at once in each command.",
)


def _checked(limits: dict[str, Any]) -> dict[str, float]:
    return {name: _LIMITS[name].check(value) for name, value in flags.given(limits).items()}


@click.command()
@click.argument("name", metavar="HOST", type=click.Choice(list(HOSTS)))
@click.option("--project", is_flag=True, help="Set up this project only, in its own settings.")
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
@click.option("--undo", is_flag=True, help="Take back what an earlier setup changed.")
@click.option("--no-sandbox", is_flag=True, help="Serve the MCP tools without runward's sandbox.")
@_limit_options
def setup(
    name: str, project: bool, dry_run: bool, undo: bool, no_sandbox: bool, **limits: Any
) -> None:
    """Route an agent host's shell through runward, and give it runward's tools.

    HOST is claude, codex, gemini or opencode. All else in its settings stays as it is. To change
    an option, run this again with all the options that you want.
    """
    if undo and (no_sandbox or flags.given(limits)):
        raise click.UsageError("--undo takes only --project and --dry-run.")
    host = HOSTS[name]
    request = Request(_this_project() if project else None, not no_sandbox, _checked(limits))

    draft = Draft(host.folder(request.project))
    if not undo:
        host.set_up(draft, request)
    changes = list(draft.describe())
    if not dry_run:
        draft.commit()

    for line in changes:
        print(common.visible(line))
    where = common.visible(request.project.root) if request.project else "all your projects"
    if dry_run:
        print("Nothing was changed, because of --dry-run.")
    elif undo and not draft.was_set_up:
        print(f"{name} was not set up for {where}, so nothing was changed.")
    elif undo:
        print(f"{name} is no longer set up for {where}. Restart any session that is open.")
    elif changes:
        print(f"{name} is set up for {where}. Restart any session that is open.")
    else:
        print(f"{name} was already set up for {where}.")

    if undo:
        notes = _other_set_up(host, request)
    else:
        notes = [_ASKS, *draft.notes, *host.caveats(find_project()), *_cautions(request)]
    for note in notes:
        print(common.visible(note))


def _other_set_up(host: Host, request: Request) -> list[str]:
    """The set-up that an undo leaves in force here, if there is one."""
    if not os.path.isdir(host.folder(None if request.project else find_project())):
        return []
    if request.project:
        return ["It is still set up for all your projects. Leave out --project to undo that."]
    return ["It is still set up for this project. Add --project to undo that."]


def _this_project() -> Project:
    project = find_project()
    if _is_inside(os.path.expanduser("~"), project.root):
        raise click.UsageError(
            f"{project.root} holds your home directory, so it is no project."
            " Run this in a project, or leave out --project."
        )
    return project


def _cautions(request: Request) -> list[str]:
    cautions = []
    if request.project:
        cautions.append("These settings have this machine's paths, so do not commit them.")

    root = find_project().root
    if _is_inside(installed("runward"), root) and not _is_inside(os.path.expanduser("~"), root):
        cautions.append(
            f"runward is installed inside {root}, where an agent that works there could change it."
        )
    return cautions


def _is_inside(path: str, folder: str) -> bool:
    return os.path.commonpath([os.path.realpath(path), folder]) == folder


@click.command(context_settings={"allow_interspersed_args": False})
@_limit_options
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True)
def host(argv: tuple[str, ...], **limits: Any) -> NoReturn:
    """Start an agent's host with its shell routed through runward, changing none of its files.

    The host takes this process's place. It gets no MCP server: `runward setup` adds that.
    """
    if not argv[0]:
        raise click.UsageError("The command is empty.")
    known, home = host_of(argv), resolve_home(None)
    require_plain(home)
    route = route_for(known.name if known else None, home, _checked(limits))

    # Hosts that are running may use other scripts, so each set of them has a folder of its own.
    route_once = known.route_once if known else route_any
    texts: list[str] = []
    folder = os.path.join(home, "hosts", "new")

    def collect(name: str, text: str) -> str:
        texts.append(text)
        return name

    def write(name: str, text: str) -> str:
        save_script(os.path.join(folder, name), text)
        return os.path.join(folder, name)

    route_once(collect, route, folder)
    digest = hashlib.sha256(os.fsencode("".join(texts))).hexdigest()[:16]
    folder = os.path.join(home, "hosts", digest)
    make_directory(folder)

    # A host that is also set up keeps that route, which takes the limits from here.
    os.environ.update(route.limits)
    os.environ.update(route_once(write, route, folder), RUNWARD_OWNER_PID=str(os.getpid()))
    common.become(argv, os.environb)
