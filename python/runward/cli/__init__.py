"""The `runward` command. Each subcommand's module is imported only when it is used."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import signal
import sys
from typing import Any, NoReturn

import click

from runward import Error, __version__
from runward.cli import common

#: Command -> module in this package, where it is the attribute of the same name.
_MODULES = {
    "approve": "approve",
    "audit": "audit",
    "mcp": "mcp",
    "serve-target": "serve_target",
}
_HIDDEN = ("serve-target",)
#: These exit with the program's code, so that 1 and 2 cannot also mean a failure of ours.
_SPEAK_FOR_A_PROGRAM = ("run", "wait", "attach")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for name in _MODULES if name not in _HIDDEN]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"{__name__}.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
            return result
        except Error as error:
            common.print_error(error)
            ctx.exit(common.OWN_FAILURE if ctx.invoked_subcommand in _SPEAK_FOR_A_PROGRAM else 1)
        except click.UsageError as error:
            error.message = common.visible(error.message, keep="\n")
            if ctx.invoked_subcommand not in _SPEAK_FOR_A_PROGRAM:
                raise
            error.show()
            ctx.exit(common.OWN_FAILURE)
        except KeyboardInterrupt:
            common.die_of(signal.SIGINT)
        except BrokenPipeError:
            common.die_of(signal.SIGPIPE)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="runward %(version)s")
def runward() -> None:
    """Start a command, leave, come back from anywhere, read it, stop it.

    State lives in $RUNWARD_HOME, or else in ~/.local/state/runward.
    """


def _fill_closed_streams() -> None:
    # Otherwise the next file that we open would become a standard stream, and be passed on as one.
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            null = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(null, True)
            setattr(sys, name, os.fdopen(null, "w" if descriptor else "r", closefd=False))


def main() -> NoReturn:
    _fill_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        with contextlib.suppress(ValueError):
            sys.stdout.reconfigure(errors="backslashreplace")
    runward.main(prog_name="runward")
