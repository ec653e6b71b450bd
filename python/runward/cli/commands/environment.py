"""`runward exec` and `runward env`."""

from __future__ import annotations

import os
import re
import shlex
import sys
from typing import NoReturn

import click

from runward._base.ops import run_blocking
from runward._client.stacks.down import find_stack
from runward._client.stacks.environment import Environment, environment_of
from runward.cli import common
from runward.cli.stack_flags import directory_option, file_option

_COMMAND = "runward.command"
#: bash or zsh runs what is assigned to these, at once or later, or refuses the assignment.
_SHELLS_OWN = re.compile(
    r"R?PS[0-4]|[RS]?PROMPT.*|BASH(_.*|OPTS|PID)|SHELLOPTS|ZSH_.*|S?RANDOM|E?[UG]ID|PPID|_"
    r"|OPTIND|HISTCMD|HISTSIZE|SAVEHIST|SECONDS|LINENO|LINES|COLUMNS|SHLVL|MAILCHECK|MAILPATH"
    r"|FUNCNEST|KEYTIMEOUT|LISTMAX|TRY_BLOCK_.*|TTYIDLE|ERRNO|status|prompt|ARGC|ZLE_.*|TMOUT"
    r"|REPORT(TIME|MEMORY)|DIRSTACKSIZE"
)


class _CommandAfterDashes(click.Command):
    """click drops a `--`, which alone tells a service from a program."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND] = args[end + 1 :]
        self.allow_extra_args = ctx.allow_extra_args = end == len(args)
        return super().parse_args(ctx, args[:end])


def _environment(service: str | None, cwd: str | None, file: str | None) -> Environment:
    with common.open_client() as client:
        found = run_blocking(environment_of(client, find_stack(client, cwd, file), service))
    for warning in found.warnings:
        common.note(warning)
    return found


@click.command(cls=_CommandAfterDashes)
@click.argument("service", metavar="[SERVICE] -- COMMAND...", required=False)
@directory_option
@file_option
def exec(service: str | None, cwd: str | None, file: str | None) -> NoReturn:
    """Run a command with the variables of the stack, or with a service's variables and directory.

    The command takes this process's place, so it has the terminal and gives the exit code. It is
    not a run, and it has none of the service's limits or sandbox.
    """
    argv = click.get_current_context().meta[_COMMAND]
    if not argv or not argv[0]:
        raise click.UsageError("Put -- before the command, as in `runward exec -- pytest`.")

    found = _environment(service, cwd, file)
    variables = {} if found.clear_env else dict(os.environ)
    if directory := found.cwd or cwd:
        os.chdir(directory)
        variables["PWD"] = os.getcwd()
    variables |= found.variables

    exact = {common.exact_bytes(name): common.exact_bytes(it) for name, it in variables.items()}
    common.become(argv, exact)


@click.command()
@click.argument("service", required=False)
@directory_option
@file_option
@common.json_option
def env(service: str | None, cwd: str | None, file: str | None, as_json: bool) -> None:
    """Print the variables of the stack or of a service, for eval "$(runward env)"."""
    variables = _environment(service, cwd, file).variables
    if as_json:
        common.print_json(variables)
        return

    for name, value in sorted(variables.items()):
        if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name) or _SHELLS_OWN.fullmatch(name):
            common.note(f"{name} is left out, since a shell cannot take it. Use `runward exec`.")
            continue
        line = f"export {name}={shlex.quote(value)}\n"
        common.write(
            1, common.exact_bytes(common.visible(line, "\n") if sys.stdout.isatty() else line)
        )
