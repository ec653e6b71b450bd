"""The `runward` command. Each subcommand's module is imported only when it is used."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import os
import signal
import sys
from typing import Any, NoReturn

import click

from runward import Error, __version__
from runward.cli import common

#: Command -> module in `commands`, where it is the attribute of the same name.
_MODULES = {
    "run": "run",
    "start": "run",
    "ps": "ps",
    "status": "status",
    "logs": "logs",
    "top": "top",
    "events": "events",
    "wait": "wait",
    "stop": "stop",
    "restart": "restart",
    "up": "up",
    "down": "down",
    "exec": "environment",
    "env": "environment",
    "send": "send",
    "attach": "attach",
    "batch": "batch",
    "retry": "retry",
    "tune": "tune",
    "results": "results",
    "limit": "limit",
    "targets": "targets",
    "prune": "prune",
    "forget": "forget",
    "doctor": "doctor",
    "approve": "approve",
    "audit": "audit",
    "setup": "setup",
    "host": "setup",
    "mcp": "mcp",
    "serve-target": "serve_target",
}
_HIDDEN = ("serve-target",)
#: These exit as the work did, so that 1 and 2 cannot also mean a failure of ours.
_SPEAK_FOR_WORK = ("run", "start", "wait", "attach", "batch", "retry", "exec", "host")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for name in _MODULES if name not in _HIDDEN]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"{__name__}.commands.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        if not gc.isenabled():
            # `_runward_command` has turned it off for the imports, whose objects all stay in use.
            gc.freeze()
            gc.enable()
        return command

    def invoke(self, ctx: click.Context) -> Any:
        code = None
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except click.UsageError as error:
            click.UsageError(common.visible(error.format_message(), keep="\n"), error.ctx).show()
            code = error.exit_code
        except Error as error:
            common.print_error(error)
        except KeyboardInterrupt:
            common.die_of(signal.SIGINT)
        except common.Signalled as signalled:
            common.die_of(signalled.number)
        except BrokenPipeError:
            common.die_of(signal.SIGPIPE)
        except OSError as error:
            common.note(str(error))
            # What could not be written would be tried again at exit, and change the exit code.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if ctx.invoked_subcommand in _SPEAK_FOR_WORK:
            code = common.OWN_FAILURE
        raise SystemExit(code or ctx.meta.get("error_code", 1))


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


def _undo_locale_coercion() -> None:
    """In the C locale, Python sets LC_CTYPE for itself. Programs are to get the caller's."""
    if os.environ.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
            given = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
            del os.environ["LC_CTYPE"]
            if b"LC_CTYPE" in given:
                os.environb[b"LC_CTYPE"] = given[b"LC_CTYPE"]


def main() -> NoReturn:
    # MCP hosts strip the user's locale, so there UTF-8 is the better guess.
    if sys.argv[1:2] != ["mcp"]:
        _undo_locale_coercion()
    _fill_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        with contextlib.suppress(ValueError):
            sys.stdout.reconfigure(errors="backslashreplace")
    try:
        runward.main(prog_name="runward")
    finally:
        # Or the interpreter would go through all that was imported, twice, on its way out.
        gc.freeze()
