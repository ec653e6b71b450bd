"""The small scripts that a host's settings name, in place of `runward-shell` itself.

Each carries the state directory and the limits. If runward is gone, it runs the plain shell.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from shlex import quote

_MARK = "# Written by runward, for the shell of an agent's host."
_SHELL = "# shell: "
_WRAPS = "# wraps: "
_HEAD_BYTES = 16_384

#: Stores a script under a relative name, and gives its path.
Write = Callable[[str, str], str]


@dataclass(frozen=True)
class Route:
    """What each command is to get."""

    #: The path of `runward-shell`.
    shell: str
    variables: Mapping[str, str]
    #: Variables with numbers. A value that the host already has, as from `runward host`, wins.
    limits: Mapping[str, str]

    def head(self, wraps: str = "") -> str:
        """Comments that `shell_of` and `unwrap` read."""
        return f"{_MARK}\n{_SHELL}{self.shell}\n" + (f"{_WRAPS}{wraps}\n" if wraps else "")

    def exports(self) -> str:
        pairs = [f"{name}={quote(value)}" for name, value in self.variables.items()]
        pairs += [f'{name}="${{{name}:-{value}}}"' for name, value in self.limits.items()]
        return f"export {' '.join(pairs)}"


def _comment(path: str, label: str) -> str | None:
    """None unless the file is one of our scripts."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                lines = os.fsdecode(file.read(_HEAD_BYTES)).split("\n")
            if _MARK in lines[:2]:
                return next((it.removeprefix(label) for it in lines if it.startswith(label)), "")
    return None


def shell_of(path: str) -> str | None:
    """The `runward-shell` that one of our scripts runs. None for any other file."""
    return _comment(path, _SHELL)


def unwrap(setting: str, folder: str) -> str:
    """The user's own part of a setting, which may name a script of ours, present or deleted."""
    wrapped = _comment(setting, _WRAPS)
    if wrapped is not None:
        return wrapped
    return "" if setting.startswith(os.path.dirname(folder) + os.sep) else setting


def _bash() -> str:
    """The real one, although a script of ours may be first on `PATH`."""
    for place in ("/bin", *os.get_exec_path()):
        path = shutil.which("bash", path=place)
        if path and os.path.isabs(path) and shell_of(path) is None:
            return path
    return "/bin/bash"


def _script(body: str) -> str:
    # sh would drop exported functions, and variables with odd names. -p skips $BASH_ENV.
    return f"#!{_bash()} -p\n{body}"


def shell(write: Write, route: Route, own_shell: str = "") -> str:
    """A program that takes a shell's arguments. It is bash, unless the user has another shell."""
    name = os.path.basename(own_shell) or "bash"
    plain = f"exec {quote(own_shell)}" if own_shell else f"exec -a bash {quote(_bash())}"
    inner = _inner(write, route, f'{plain} "$@"') if own_shell else ""

    body = f"""{route.head(own_shell)}set +p
if [ -x {quote(route.shell)} ]; then
    {route.exports()}
    {inner}exec -a bash {quote(route.shell)} "$@"
fi
{plain} "$@"
"""
    return write(f"bin/{name}", _script(body))


def prefix(write: Write, route: Route, own_prefix: str = "") -> str:
    """A program that takes a whole line as its one argument, as Claude Code's prefix does."""
    if own_prefix:
        # Claude Code takes what follows the last " -" as the program's options.
        program, dash, options = own_prefix.rpartition(" -")
        words = f"{quote(program)}{dash}{options}" if program else quote(own_prefix)
        plain = f'exec {words} "$1"'
        inner = _inner(write, route, f"shift\n{plain}")
    else:
        plain = f"""case $1 in *'/snapshot-zsh-'*) exec zsh -c "$1" ;; esac
exec -a bash {quote(_bash())} -c "$1\""""
        inner = ""

    body = f"""{route.head(own_prefix)}set +p
if [ -x {quote(route.shell)} ]; then
    {route.exports()}
    {inner}exec {quote(route.shell)} -c "$1"
fi
{plain}
"""
    return write("prefix", _script(body))


def _inner(write: Write, route: Route, action: str) -> str:
    """An assignment that has `runward-shell` do `action` in place of starting bash."""
    body = f"{route.head()}set +p\nunset RUNWARD_SHELL_BASH\n{action}\n"
    return f"RUNWARD_SHELL_BASH={quote(write('inner', _script(body)))} "


def start_up_files(
    write: Write, route: Route, own: Mapping[str, str], only_with: str = ""
) -> dict[str, str]:
    """Variables that make the first `bash -c` or `zsh -c` to see them start again as a run.

    `own` has the values that the user gave those variables, which the command gets back.
    `only_with` names a variable that the host gives to the agent's commands and not to its hooks.
    """
    restore = "\n".join(
        f"export {name}={quote(own[name])}" if own.get(name) else f"unset {name}"
        for name in ("BASH_ENV", "ZDOTDIR")
    )
    applies = f"[ -x {quote(route.shell)} ]"
    if only_with:
        applies += f' && [ -n "${{{only_with}-}}" ]'

    bash = f"""{route.head(own.get("BASH_ENV", ""))}{_after_snapshot("BASH")}
{restore}
if [ -n "${{BASH_EXECUTION_STRING-}}" ] && {applies}; then
    {route.exports()}
    if [ -r /proc/$$/cmdline ]; then
        _runward=()
        while IFS= read -r -d ''; do _runward+=("$REPLY"); done </proc/$$/cmdline
    else
        _runward=(bash -c "$BASH_EXECUTION_STRING")
        ! shopt -q login_shell || _runward[1]=-lc
    fi
    exec {quote(route.shell)} "${{_runward[@]:1}}"
fi
[ ! -r "${{BASH_ENV-}}" ] || . "$BASH_ENV"
"""

    inner = _inner(write, route, 'exec zsh "$@"')
    zsh = f"""{route.head(own.get("ZDOTDIR", ""))}{_after_snapshot("ZSH")}
{restore}
if [ -n "${{ZSH_EXECUTION_STRING-}}" ] && {applies}; then
    {route.exports()}
    {inner}exec {quote(route.shell)} ${{${{options[login]:#off}}:+-l}} -c "$ZSH_EXECUTION_STRING"
fi
[ ! -r "${{ZDOTDIR:-$HOME}}/.zshenv" ] || . "${{ZDOTDIR:-$HOME}}/.zshenv"
"""
    zdotdir = os.path.dirname(write("zsh/.zshenv", zsh))
    return {"BASH_ENV": write("bash-env", bash), "ZDOTDIR": zdotdir}


def _after_snapshot(shell: str) -> str:
    """Codex restores the user's profile with a line of 40 KB, which ends by executing a new shell.

    That second shell has the agent's own words as its line, so it is the one to become a run.
    """
    patterns = (f"""__CODEX_SNAPSHOT*"exec '"*"/{name}' -c "*""" for name in ("bash", "zsh"))
    return f"case ${{{shell}_EXECUTION_STRING-}} in {' | '.join(patterns)}) return ;; esac"


def own_start_up_files(values: Mapping[str, str], folder: str) -> dict[str, str]:
    """What `start_up_files` takes, from variables that may already name its files."""
    zdotdir = values.get("ZDOTDIR", "")
    zshenv = os.path.join(zdotdir, ".zshenv")
    unwrapped = unwrap(zshenv, folder) if zdotdir else ""
    return {
        "BASH_ENV": unwrap(values.get("BASH_ENV", ""), folder),
        "ZDOTDIR": zdotdir if unwrapped == zshenv else unwrapped,
    }


def starter(write: Write, route: Route, name: str, project: str | None) -> str:
    """A program that starts the host `name` with our `bash` first on its `PATH`."""
    shell_folder = os.path.dirname(shell(write, route))
    own_folder = os.path.join(os.path.dirname(shell_folder), "start")
    if project is None:
        # A project's own set-up wins, whichever is first on PATH.
        applies = '[ "${RUNWARD_OWNER_PID-}" != $$ ]'
    else:
        applies = f"[[ $(pwd -P)/ == {quote(project.rstrip('/') + '/')}* ]]"

    body = f"""{route.head()}set +p
own={quote(own_folder)}
PATH=:$PATH:
while [[ $PATH == *":$own:"* ]]; do PATH=${{PATH/":$own:"/:}}; done
PATH=${{PATH#:}}
PATH=${{PATH%:}}
if {applies}; then
    export PATH={quote(shell_folder)}:$PATH RUNWARD_OWNER_PID=$$
fi
exec {name} "$@"
"""
    return write(f"start/{name}", _script(body))
