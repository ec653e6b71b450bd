"""Every argument, defined once.

Validation, MCP schemas and flags are made from these tables when runward starts. `make generate`
makes the typed keywords and `docs/reference/fields.md` from them.

The links in a field's `details` are relative to that page.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from runward import _native
from runward._base.errors import InvalidArgumentError
from runward._model.checks import MAX_U32 as MAX_U32
from runward._model.checks import Field as Field

if TYPE_CHECKING:
    from runward._model import shapes

Given = TypeVar("Given", bound=Mapping[str, object])
Checked = TypeVar("Checked", bound=Mapping[str, object])

CACHES = "@caches"
_MAX_AT_ONCE = 100_000
_CORE_DEFAULTS = json.loads(_native.DEFAULTS)


def table(*fields: Field) -> dict[str, Field]:
    return {field.name: field for field in fields}


def _core_table(part: str, *fields: Field) -> dict[str, Field]:
    """A table whose fields have the defaults that the core gives them."""
    defaults = _CORE_DEFAULTS[part]
    return {
        field.name: field._replace(default=defaults[field.name])
        if field.name in defaults
        else field
        for field in fields
    }


class Arguments(dict[str, Field], Generic[Given, Checked]):
    """The table of one call, with the types of its values before and after the check.

    `make generate` writes the two types of each such table in this module to `shapes.py`.
    """

    def check(self, given: Given) -> Checked:
        return cast(Checked, check_all(self, given))

    def pick(self, values: Mapping[str, object]) -> Given:
        """This table's part of values that have no static type, such as flags. Check it later."""
        return cast(Given, {name: values[name] for name in self if name in values})


def check_all(fields: Mapping[str, Field], given: Mapping[str, object]) -> Any:
    """Checks each value, and leaves out those that are None. The result's type is the table's."""
    checked = {}
    for name, value in given.items():
        field = fields.get(name)
        if field is None:
            raise unknown_argument(name, fields)
        if value is not None:
            checked[name] = field.check(value)

    if "files" in checked and not checked.setdefault("scratch", True):
        hint = "They are written in the scratch directory. Leave out one of the two."
        raise InvalidArgumentError("files does not go with scratch=false", hint)
    return checked


def unknown_argument(name: object, known: Iterable[str]) -> InvalidArgumentError:
    import difflib

    if name in SERVICE and ("retries" in known or "depends_on" in known):
        hint = "It is for a single run or a stack's service. A batch's tasks have retries."
        return InvalidArgumentError(f"{name} does not apply here", hint)

    if name == "session" and ("retries" in known or "depends_on" in known):
        hint = "Tasks run side by side, so none follows another. Give cwd and env."
        return InvalidArgumentError("session is for single runs", hint)

    close = difflib.get_close_matches(str(name)[:80], list(known), n=1)
    hint = f"Did you mean {close[0]}?" if close else f"Known ones: {', '.join(known) or 'none'}."
    return InvalidArgumentError(f"unknown argument {name!r:.80}", hint)


#: What describes a program and its supervision, for a run, a task and a batch's defaults alike.
PROGRAM = _core_table(
    "run",
    Field(
        "argv", "argv", "Program and arguments, run with no shell. Give this or command.",
        details="""The program and its arguments, executed with no shell. The program is found on
        the run's own `PATH`, from the run's `cwd`. Give exactly one of `argv` and `command`. In
        Python, a list as the first argument is `argv`. On the command line, it follows `--`.""",
    ),
    Field(
        "command", "text", "A line for bash -c. Give this or argv.",
        details="""A line for `bash --norc -c`, or for `sh` where there is no bash. It may be as
        long as `getconf ARG_MAX` allows, which is usually 2 MiB. If the line is only plain or
        single-quoted words that name a program, runward executes them as bash would, without
        starting bash. In Python, a string with `shell=True` is `command`.""",
    ),
    Field(
        "cwd", "text", "Working directory.",
        details="""The working directory. The default is the caller's. On another target it is a
        path on that machine, and the default is the home directory there.""",
    ),
    Field(
        "scratch", "boolean", "Start in a new directory, which is removed when the tree has gone.",
        details="""Each attempt starts in [a new directory](../scratch.md), which is removed when
        its tree has gone. With `sandbox`, the tree can write only there and in `writable`.

        `cwd` is then only the place from which `env_file`, `watch` and a sandbox's paths are
        taken. It does not go with `session`.""",
    ),
    Field(
        "files", "files", "Files to write in the scratch directory first. It implies scratch.",
        details="""The files that the scratch directory starts with, as in `{"pkg/a.py": TEXT}`. It
        implies `scratch`. A file that begins with `#!` is executable. A task's files lie over its
        batch's. Each may give 1,000 files, with 4 MiB in all. They are stored as `input` is.

        On the command line, give `--files NAME=TEXT`, or `--files PATH` for a copy of a file.""",
    ),
    Field(
        "env", "env", "Variables laid over the inherited ones.",
        details="""Variables laid over the caller's environment as it is at the call. Their values
        never appear in a reply or a log. On the command line, `-e NAME` alone passes the value
        that the variable has there.""",
    ),
    Field(
        "env_file", "text", "A dotenv file, read at each start, beneath env.",
        details="""A dotenv file of up to 1 MiB, whose variables lie beneath `env`. The file is on
        the target, and a relative path is taken from `cwd`. `${NAME}` is expanded, except inside
        single quotes.

        The file is read at each start, add and retry, and its values are never stored. A run's
        later attempts keep the values of its first. A task's file replaces its batch's file.""",
    ),
    Field(
        "clear_env", "boolean", "Inherit no variables.",
        details="The program inherits no variables. It still gets `env` and `env_file`.",
    ),
    Field(
        "name", "name", "A name usable as its id.",
        details="""A name that works wherever an id does. It means the workspace's newest work of
        that name. A start with the name of unfinished work returns that work if the request is
        the same, and is a `conflict` if it is not.

        A name begins with a letter, a digit or `_`, and may go on with `.` and `-` too.""",
    ),
    Field(
        "timeout_s", "number", "End the tree after this long; 0 for never.",
        details="""The deadline, counted from the program's start. At the deadline runward ends the
        tree, and the outcome is `timeout`. No client needs to be alive. 0 means no deadline.""",
    ),
    Field(
        "kill_after_s", "number", "The time from TERM to KILL (default {default}).",
        details="""The time from the first signal to KILL, whenever runward
        [ends the tree](../endings.md#when-runward-ends-it). 0 kills at once.""",
    ),
    Field(
        "idle_timeout_s", "number", "End the tree after this long without output.",
        details="""A deadline that is reached after this long without output. Output that waits for
        a slow reader of `runward run` counts as output. 0 means no limit.""",
    ),
    Field(
        "lifetime", "choice", "With owner, it is stopped when the process that started it ends.",
        choices=("detached", "owner"),
        details="""`detached` work outlives the process that started it. `owner` work is stopped
        when that process ends, however it ends. A batch with `owner` can have no detached task.

        `Supervisor.run`, `runward run` and a foreground `runward batch` stop their work in that
        way by default. The leftovers that they have kept go on, unless you name `owner`.""",
    ),
    Field(
        "owner_pid", "integer", "Stop it when this process ends.", 1, 2**31 - 1,
        details="""The work is stopped when this process ends, however it ends. So are the leftovers
        that it has kept. The pid is that of a live process on the machine where the work runs, so
        over SSH it is one of the remote host's.

        It applies beside `lifetime`. A task whose own owner has ended by its turn is `stopped`. If
        a batch's owner has ended, a retry of the batch has no owner.""",
    ),
    Field(
        "leftovers", "choice",
        "For processes left at exit (default: kept as a run).",
        choices=("kill", "wait", "keep"),
        details="""What happens to the processes that are
        [left when the program exits](../endings.md#when-the-program-exits). `kill` ends them.
        `wait` makes the run last until they have gone. `keep` makes them a run of their own, to
        which this run's deadline does not apply.

        By default they are kept, under this run's deadline. The default is `kill` with `restart`
        or `scratch`, and otherwise `wait` on Ray. By default, what a task has kept is stopped
        before its next attempt.""",
    ),
    Field(
        "linger_s", "number",
        "Wait at its exit for leftovers still working (default {default}).",
        details="""After the program has exited, the run waits up to this long for leftovers that
        are [still working](endings.md#lingering). Then `leftovers` applies.""",
    ),
    Field(
        "stop_signal", "signal", "First signal of an ending (default {default}).",
        details="The first signal that the tree gets when runward ends it.",
    ),
    Field(
        "stop_order", "choice", "Which processes get the first signal (default {default}).",
        choices=("together", "parents_first"),
        details="""Which processes get the first signal. With `parents_first`, a process that
        handles the signal is left to end its own children, for up to half of `kill_after_s`. With
        `together`, the whole tree gets the signal at once.""",
    ),
    Field(
        "merge_output", "boolean", "Merge stderr into stdout.",
        details="Both streams are stored as `stdout`, in the order in which they were written.",
    ),
    Field(
        "stdin", "choice", "Choose pipe or pty to send input later.",
        choices=("closed", "pipe", "pty"),
        details="""`closed` is `/dev/null`. `pipe` and `pty` take input later. A `pty` is a
        terminal, so it merges stderr into stdout.

        A line that is too long for a terminal is handed over in parts of about 4,000 bytes, with
        the terminal's end-of-file key between them. A program that switches to raw mode before
        it reads them sees that key.""",
    ),
    Field(
        "input", "data", "Text for its stdin.",
        details="""Text or bytes that the program reads first on its standard input. If `stdin` is
        `closed`, end of file follows.

        For a local run, a large input costs about what it does in `subprocess`. In a batch or over
        SSH it travels as JSON, where binary data is slow and up to six times as large.""",
    ),
    Field(
        "rows", "integer", "pty height (default {default}).", 2, _native.MAX_TERMINAL_CELLS,
        details="The height of a `pty`.",
    ),
    Field(
        "cols", "integer", "pty width (default {default}).", 2, _native.MAX_TERMINAL_CELLS,
        details="The width of a `pty`.",
    ),
    Field(
        "max_output_bytes", "integer", "Head and tail kept per stream (default {default}).",
        details="""How much of each stream is stored. Half is for the head and half for the tail.
        With `restart`, all of it is for the most recent output. 0 stores nothing. The program is
        never blocked or killed for printing.""",
    ),
    Field(
        "max_memory_mb", "number", "Memory limit for the tree, MiB.", 1,
        details="""A limit on the whole tree's memory, in MiB. Past it the tree is ended, and the
        outcome is `limit`. Memory is sampled about every 25 ms, so a tree can overshoot. A run
        whose final `max_rss_bytes` is over the limit is `limit` too, even if it exited with 0.

        What counts is resident memory, with shared pages divided among their sharers, plus open
        memfds. Files in `/dev/shm` or another tmpfs do not count, because the kernel does not say
        who filled them.""",
    ),
    Field(
        "max_cpu_s", "number", "CPU time limit for the tree.", 0.01,
        details="""A limit on the whole tree's CPU time. It is sampled as `max_memory_mb` is. A run
        whose final `cpu_s` is over the limit is `limit` too, even if it exited with 0.

        If a parent ignores SIGCHLD, the kernel does not report the time of a child that comes and
        goes between two samples.""",
    ),
    Field(
        "max_processes", "integer", "Processes at once in the tree.", 1, MAX_U32,
        details="""If the tree has more processes than this at once, it is killed with no grace,
        and the outcome is `limit`. Threads do not count. The count is sampled about every 25 ms,
        so a tree can overshoot. Against hostile code, use a cgroup's `pids.max` as well.""",
    ),
    Field(
        "max_file_mb", "number", "Size limit for any one file, MiB.", 0.001, 2**40,
        details="""No file can be written past this size, in MiB. The writer gets `SIGXFSZ` or
        "File too large". If that signal ends the program, the outcome is `limit`. The number of
        files is not limited. Root can lift the limit, unless the run is sandboxed.""",
    ),
    Field(
        "max_stack_mb", "number", "The size of each process's stack, MiB.", 0.125, 2**20,
        details="""The size to which each process's main stack may grow, in MiB, as `ulimit -s` sets
        it. It may be above the usual 8 MiB, for deep recursion. A program that outgrows it gets
        `SIGSEGV`. With glibc it is also the default size of each thread's stack.""",
    ),
    Field(
        "no_network", "boolean", "Forbid IP sockets.",
        details="""The tree can make only Unix and netlink sockets, so it cannot reach loopback
        either. Set-user-id programs gain no privilege.""",
    ),
    Field(
        "allow_ports", "ports", "With sandbox or no_network: TCP ports allowed.", 1, 65_535,
        details="""In a sandbox, more loopback ports that the tree may connect to, whoever listens
        there. With `no_network`, the only TCP ports that it may bind and connect to, beside its own
        `port`. Those are on any host, unless the run is sandboxed too. UDP stays forbidden, so host
        names may not resolve.""",
    ),
    Field(
        "sandbox", "boolean", "Write only beneath cwd, and get none of your secrets.",
        details="""Runs the tree in [a sandbox](../sandbox.md). It can write beneath `cwd` and in
        few other places. Of your home directory it can read only the project, toolchains and
        git's settings. It inherits only the variables that ordinary programs need.""",
    ),
    Field(
        "writable", "paths", "More that a sandbox may write, or @caches.", choices=(CACHES,),
        details="""More directories, files, sockets or devices that a sandbox may write, such as
        `/dev/dri` for a GPU. They must exist. `@caches` stands for the package caches that your
        other projects use, in place of the project's own.""",
    ),
    Field(
        "readable", "paths", "More that a sandbox may read.",
        details="""More directories or files that a sandbox may read, such as `~/datasets`. A
        credential store inside one of them stays hidden, unless you name that store too.""",
    ),
    Field(
        "hidden", "paths", "More that a sandbox may not read.",
        details="More paths that a sandbox may not read. They outrank `readable`.",
    ),
    Field(
        "pass_env", "variables", "More variables that a sandbox inherits.",
        details="""The names of more variables that a sandbox inherits from the caller, beside
        [the usual ones](sandbox.md#variables). With `clear_env` it inherits none.""",
    ),
    Field(
        "allow_hosts", "hosts", "Hosts that a sandbox may reach, or *.example.com, or *.",
        details="""The hosts that a sandbox may reach. Each is a name, an IP address,
        `*.example.com` for the names beneath that one, or `*` for the open network.""",
    ),
)  # fmt: skip

#: Each is also the name of the capability that it needs.
ENFORCED = ("max_memory_mb", "max_cpu_s", "max_processes", "no_network", "allow_ports", "sandbox")

#: What keeps a single run up. A task has its batch's `retries` instead.
SERVICE = _core_table(
    "run",
    Field(
        "restart", "choice", "Start it again when it ends.",
        choices=("never", "on_failure", "always"),
        details="""`on_failure` [starts the program again](../services.md#restarts) after any ending
        except exit code 0. `always` starts it again after that too. A stop ends the run for good.
        So does the deadline, which counts from the first start.""",
    ),
    Field(
        "restart_delay_s", "number",
        "The pause before a restart (default {default}). It doubles, up to 30 s.",
        details="The pause before a restart. It doubles with each restart in a row, up to 30 s.",
    ),
    Field(
        "max_restarts", "integer", "Give up after this many restarts in a row (default {default}).",
        0, MAX_U32 - 1,
        details="""runward gives up after this many restarts in a row. The count resets once an
        attempt has succeeded, or has been ready and has passed any health checks for 60 s.""",
    ),
    Field(
        "port", "port", "A number or auto, given as $PORT. Ready once it listens there.",
        1, 65_535,
        details="""The TCP port that the program gets as `$PORT`. The run is not ready until a
        process of its own tree listens there.

        `auto` picks a free port. It stays the same for this workspace and name, unless something
        else takes it. A number that something else holds is a `conflict`, which names the
        holder.""",
    ),
    Field(
        "ready_output", "pattern", "Ready once this regex is printed.",
        details="The run is not ready until this regex matches the present attempt's output.",
    ),
    Field(
        "ready_http", "url_path", "Ready once this path on its port gives 2xx or 3xx.",
        details="""The run is not ready until this path on its `port` answers with 2xx or 3xx, over
        plain HTTP. It needs `port`.""",
    ),
    Field(
        "ready_command", "text", "Ready once this command exits 0.",
        details="""The run is not ready until this shell line exits with 0. The line gets the run's
        directory and environment, and may take 10 s each time.""",
    ),
    Field(
        "ready_timeout_s", "number", "Unhealthy if not ready by then (default {default}).",
        details="""An attempt that is not ready after this long ends as `unhealthy`, and `error`
        says which check did not hold. 0 means no limit.""",
    ),
    Field(
        "health_http", "url_path", "Like ready_http, repeated; unhealthy after 3 failures.",
        details="""A check like `ready_http`, which is repeated once the run is ready. Three
        failures in a row end the attempt as `unhealthy`.""",
    ),
    Field(
        "health_command", "text", "Like ready_command, repeated.",
        details="""A check like `ready_command`, which is repeated once the run is ready. Three
        failures in a row end the attempt as `unhealthy`.""",
    ),
    Field(
        "health_interval_s", "number",
        "The time between health checks (default {default}).", 0.01,
        details="""The time from the end of one round of health checks to the next. A check may take
        this long too, except that it always gets 2 s and never more than 10 s.""",
    ),
    Field(
        "stop_command", "text", "Run before the tree is ended, for work held elsewhere.",
        details="""A shell line that ends [work held elsewhere](../services.md#work-held-elsewhere),
        such as `docker stop NAME`. It runs first whenever runward ends a running attempt, for up
        to `kill_after_s`. Then the tree is ended as usual.""",
    ),
    Field(
        "watch", "words", "Restart it when a file changes that one of these globs names.",
        details="""Globs from `cwd`, such as `app/**/*.py`, or directories. When a file that they
        name changes, [the run restarts](../edit-loop.md). What git ignores is left out. Whenever
        the program has ended and no restart is due, the run waits for the next change.""",
    ),
    Field(
        "watch_ignore", "words", "Globs that watch leaves out.",
        details="""Globs from `cwd`, such as `**/*.log`, or directories, whose changes restart
        nothing. It has no effect without `watch`.""",
    ),
)  # fmt: skip
#: The fields whose value is a line for the shell, beside the run's own program.
SIDE_COMMANDS = ("ready_command", "health_command", "stop_command")

#: What a service in a stack's file has, beside a run's fields.
STACK_SERVICE = table(
    Field(
        "once", "boolean", "It ends, and its dependants wait for it to succeed.",
        details="""The entry is a step that ends, such as a migration. The services that depend on
        it wait for it to succeed.""",
    ),
    Field(
        "depends_on", "names", "Services that must be ready first.",
        details="The services that must be ready, or with `once` have succeeded, before it starts.",
    ),
    Field(
        "replicas", "integer", "Run this many, as NAME.1, NAME.2 and so on.", 1, 100,
        details="""Runs this many copies, named `NAME.1`, `NAME.2` and so on. Each gets its number
        as `$RUNWARD_REPLICA`, and a port of its own if there is a `port`. A fixed `port` is the
        first one's, and the others count up from it.""",
    ),
    Field(
        "autostart", "boolean", "With false, it starts only when named or needed.", default=True,
        details="With `false`, `up` starts it only if it is named, or if another depends on it.",
    ),
)  # fmt: skip
#: What a call can say about a stack.
STACK = table(
    Field("services", "names", "Only these, and what they depend on."),
    Field("file", "text", "Another stack file: NAME.toml, or else a Procfile."),
)

WORKSPACE = Field(
    "workspace", "name", "Namespace for names, keys and lists.",
    details="""A namespace for [names](../runs.md#names), keys, listings and the running limit. An
    id is found from any workspace. The default is that of the supervisor or the server, which is
    `default` unless you have chosen another.""",
)  # fmt: skip
TARGET = Field(
    "target", "word", "Where it runs (default {default}).",
    maximum=_native.MAX_NAME_CHARS, default="local",
    details="""Where the work runs: on this machine, or on an [SSH](../ssh.md) or [Ray](../ray.md)
    target of [`config.toml`](config.md#targets). A field that the target cannot honour is refused
    as `unsupported`. [Targets](targets.md) lists those fields.""",
)  # fmt: skip
KEY = Field(
    "idempotency_key", "word", "A repeat with this key acts once.",
    maximum=_native.MAX_NAME_CHARS,
    details="""Makes a start, an add, a stop or a retry
    [safe to repeat](../runs.md#idempotency-keys). The same key and request act once, across
    processes and crashes. The same key with another request is a `conflict`.""",
)  # fmt: skip
REFERENCE = Field("id", "word", "A run's id or name, a batch's id, or BATCH_ID/TASK.")
PLACEMENT = table(WORKSPACE, TARGET, KEY)

SESSION = Field(
    "session", "name", "Begin with this session's directory, variables and functions.",
    details="""The run begins with the directory, variables and functions that
    [this session](../sessions.md) has kept, and a `command` leaves its changes there. Only a
    single run can have a session.""",
)  # fmt: skip

RUN = PROGRAM | table(SESSION) | SERVICE | PLACEMENT
PRIORITY = Field(
    "priority", "integer", "The highest starts first (default {default}).",
    -(10**9), 10**9, default=0,
    details="""Of the tasks that could start, the one with the highest priority goes first. Among
    equals, the earliest in the input goes first. A task's priority can be changed while it is
    queued.""",
)  # fmt: skip
TASK = PROGRAM | table(
    Field(
        "name", "label", "Any label. Its id is BATCH/NAME.",
        details="""Any one-line label, such as `suite/12`. The default is the task's index.
        `BATCH/NAME` works wherever a run's id does.""",
    ),
    Field(
        "depends_on", "names", "Tasks that must succeed first.",
        details="""The names of the tasks that must succeed first. If one of them does not, this
        task is `skipped`.""",
    ),
    PRIORITY,
    Field(
        "labels", "values", "Its own values, given back with its result.",
        details="Your own values for the task, up to 1 MiB of JSON. Its status gives them back.",
    ),
    Field(
        "title", "text", "What lists show in place of its command.",
        details="What lists show in place of the command. A policy still judges the command.",
    ),
)  # fmt: skip

BATCH_OPTIONS = _core_table(
    "batch",
    Field(
        "concurrency", "integer", "Tasks at once (default: the CPUs).", 1, _MAX_AT_ONCE,
        details="""How many tasks run at once. The default is the size of the `pool`, or else the
        number of usable CPUs.

        If processes or descriptors run out, the batch goes on with fewer tasks at once and says
        so in `warnings`. It comes back up when it can. If not even one task can start for a second
        or two, the batch stops itself.""",
    ),
    Field(
        "retries", "integer", "Further attempts for a failed task.", 0, 10_000,
        details="Further attempts for a task that fails. A task that was `stopped` gets none.",
    ),
    Field(
        "retry_lost", "boolean", "Also retry lost tasks, which may have run.",
        details="`retries` also applies to a `lost` task, although it may have done its work.",
    ),
    Field(
        "max_failures", "integer", "Skip the rest after this many failures.", 1, MAX_U32,
        details="""After this many tasks have failed or been lost, the running ones finish and the
        rest are skipped.""",
    ),
    Field(
        "max_successes", "integer", "Skip the rest after this many successes.", 1, MAX_U32,
        details="""After this many tasks have succeeded, the running ones finish and the rest are
        skipped. The batch is then `completed`.""",
    ),
    Field(
        "halt", "choice", "With now, running tasks are stopped at either maximum.",
        choices=("soon", "now"),
        details="""What happens to running tasks at `max_failures` or `max_successes`. They finish,
        unless this is `now`, which stops them.""",
    ),
    Field(
        "retry_delay_s", "number",
        "The pause before a task's next attempt. It doubles, up to 30 s.",
        details="""A pause before a task's next attempt, during which the task holds no slot. It
        doubles with each attempt, up to 30 s.""",
    ),
    Field("start_delay_s", "number", "The least time between two starts."),
    Field(
        "min_free_mb", "number", "Start no further task while less memory than this is free.",
        details="""No task starts while less memory than this is free, in MiB. Running tasks go
        on. [Free memory](batches.md#free-memory) says what counts as free.""",
    ),
    Field(
        "pool", "pool", "A variable's values, of which each running task holds one alone.",
        details="""Values to share out, as in `{"GPU": ["0", "1"]}` or `--pool GPU=0,1`. Each
        running task holds one value alone, as that variable. Several variables need equally many
        values, and a task gets those at one position.""",
    ),
    Field(
        "warm", "boolean", "Fork Python tasks from an interpreter that is already running.",
        details="""A task that is a Python running a script, `-c`, `-m` or `-` gets a
        [warm start](../warm-starts.md). Any other task starts cold, and a warning counts those and
        says why.""",
    ),
    Field(
        "preload", "modules", "Modules to import once for all Python tasks. It implies warm.",
        details="""Modules that are imported once, before tasks are forked, as in
        `["numpy", "pandas"]` or `--preload numpy,pandas`. It implies `warm`. If an import fails,
        the batch stops with that error.""",
    ),
    Field(
        "open", "boolean", "Wait for more tasks until it is closed.",
        details="""An [open batch](../open-batches.md) does not finish when it is empty. It waits
        for more tasks until it is closed.""",
    ),
    PROGRAM["name"],
)  # fmt: skip
BATCH_DEFAULTS = {
    name: PROGRAM[name] for name in PROGRAM if name not in ("argv", "command", "name")
}
BATCH = BATCH_OPTIONS | BATCH_DEFAULTS | PLACEMENT

CLOSE = Field("close", "boolean", "Let an open batch finish once it is empty.")
ADD: Arguments[shapes.Add, shapes.CheckedAdd] = Arguments(table(CLOSE, KEY))
_NEW_CONCURRENCY = Field(
    "concurrency", "integer", "Tasks at once; 0 pauses.", 0, _MAX_AT_ONCE,
    details="Raises or lowers how many tasks run at once. 0 pauses the batch. No task is ended.",
)  # fmt: skip
TUNE: Arguments[shapes.Tune, shapes.CheckedTune] = Arguments(
    table(_NEW_CONCURRENCY, CLOSE, PRIORITY)
)

#: What a retry can change.
RETUNE: Arguments[shapes.Retune, shapes.CheckedRetune] = Arguments(table(
    BATCH_OPTIONS["concurrency"]._replace(
        help="Tasks at once.", details="How many tasks run at once, in this retry and later ones."
    ),
    PROGRAM["timeout_s"]._replace(
        help="A deadline in place of every task's own; 0 for never.",
        default=None,
        details="""A deadline in place of every task's own, in this retry and later ones. 0 means
        no deadline.""",
    ),
    BATCH_OPTIONS["max_failures"]._replace(
        details="Skip the rest after this many failures, in this retry and later ones."
    ),
    BATCH_OPTIONS["open"]._replace(
        details="""Whether the batch waits for more tasks until it is closed. By default it does
        so only if it was open when it was stopped or lost."""
    ),
    Field(
        "accept_env", "words", "Variables to inherit although they have changed.",
        details="""A retry is a `conflict` if an inherited variable has changed that a command
        names as `$NAME`, or that an `env_file` expands. List such variables here to use their new
        values.""",
    ),
))  # fmt: skip
ONLY_TASKS = Field(
    "tasks", "names", "Only these, by name.",
    details="The names of the only tasks to run again. By default, all that did not succeed.",
)  # fmt: skip
RETRY: Arguments[shapes.Retry, shapes.CheckedRetry] = Arguments(
    RETUNE | table(ONLY_TASKS, KEY, PROGRAM["lifetime"])
)

CURSOR = Field(
    "cursor", "word", "From the last result, for only what is new.",
    details="""The [cursor](output.md#cursors) of an earlier result. Only the output after it is
    read, and searched for `until_output`.""",
)  # fmt: skip
UNTIL = table(
    Field(
        "until_output", "pattern", "Also end the wait when this regex is printed.",
        details="""The wait also ends when this regex matches the present attempt's output, after
        any `cursor`. A match spans at most 16 KiB.""",
    ),
    Field(
        "until_port", "integer", "Also end the wait when it listens on this TCP port.", 1, 65_535,
        details="The wait also ends when a process of the run listens on this TCP port.",
    ),
    Field(
        "until_ready", "boolean", "Also end the wait when it is ready.",
        details="""The wait also ends when the run is
        [ready](../services.md#ports-readiness-and-health). A service that was ready before is
        checked again.""",
    ),
    Field(
        "until_quiet_s", "number", "Also end the wait after this long without output.", 0.001,
        details="The wait also ends when the run has printed nothing for this long.",
    ),
)  # fmt: skip
WAIT = Field(
    "wait_s", "number", "Longest wait; ends early when the run does.",
    details="""The longest time to wait. The wait ends early when the work finishes. If the time
    runs out, the work goes on. 0 does not wait. Each method, command and tool has its own
    default.""",
)  # fmt: skip
WAITS = table(WAIT) | UNTIL
WAITING: Arguments[shapes.Waiting, shapes.CheckedWaiting] = Arguments(WAITS | table(CURSOR))

DEFAULT_MAX_BYTES = 6000
VIEWING = table(
    Field(
        "view", "choice",
        "{default} (default): both ends. tail: the end. page: all, in order. screen: of a pty.",
        choices=("summary", "tail", "page", "screen"), default="summary",
        details="""Which [part of the output](output.md#views) is shown. `summary` is the head and
        the tail. `tail` is the end. `page` is everything in order, one page a call. `screen` is
        the present screen of a `pty`.""",
    ),
    Field(
        "grep", "pattern", "Regex: only matching lines, numbered, with context.",
        details="""Shows only the lines that [match this regex](output.md#searching), with their
        numbers and the lines around them. It does not apply to `tail` or `screen`.""",
    ),
    Field(
        "max_bytes", "integer", "Output budget (default {default}).", 1, 64 << 20,
        default=DEFAULT_MAX_BYTES,
        details="The most text to return. `omitted_bytes` counts what is left out.",
    ),
)  # fmt: skip
READ: Arguments[shapes.Read, shapes.CheckedRead] = Arguments(table(CURSOR) | VIEWING)
POLL: Arguments[shapes.Poll, shapes.CheckedPoll] = Arguments(WAITS | READ)

INPUT: Arguments[shapes.Input, shapes.CheckedInput] = Arguments(table(
    Field(
        "text", "data", "Sent as it is; add \\n or the enter key to end a line.",
        details="Text or bytes, sent as they are. Add `\\n` or the key `enter` to end a line.",
    ),
    Field(
        "keys", "words", "Sent after text: enter, tab, escape, up, ctrl-c, f1...",
        details="""[Keys](output.md#typing) to send after the text, such as `enter`, `tab`,
        `escape`, `up`, `ctrl-c` or `f1`.""",
    ),
    Field("eof", "boolean", "Then send end of file.", details="Sends end of file after the keys."),
    Field(
        "signal", "signal", "Then signal the program's group, e.g. SIGINT.",
        details="A signal to send last, to the program's process group. It needs no `stdin`.",
    ),
))  # fmt: skip
SEND: Arguments[shapes.Send, shapes.CheckedSend] = Arguments(INPUT | WAITS | VIEWING)

DEFAULT_GRACE_S = 5.0
STOP: Arguments[shapes.Stop, shapes.CheckedStop] = Arguments(table(
    Field(
        "grace_s", "number", "How long to wait for it to end (default {default}).",
        default=DEFAULT_GRACE_S,
        details="""How long the call waits for the tree to be gone. If the time runs out,
        `acknowledged` is false and the stop goes on. It does not affect when KILL is sent.""",
    ),
    Field(
        "kill_after_s", "number", "From TERM to KILL; 0 kills at once.",
        details="The time from the first signal to KILL, in place of the run's. 0 kills at once.",
    ),
    Field(
        "signal", "signal", "In place of its stop_signal.",
        details="The first signal, in place of the run's `stop_signal`.",
    ),
    KEY,
))  # fmt: skip

DEFAULT_RESTART_GRACE_S = 30.0
RESTART: Arguments[shapes.Restart, shapes.CheckedRestart] = Arguments(table(
    Field(
        "grace_s", "number", "How long to wait for it (default {default}).",
        default=DEFAULT_RESTART_GRACE_S,
        details="How long the call waits for the tree to end and the next attempt to start.",
    ),
))  # fmt: skip

UNFINISHED = ("queued", "running", "stopping")
TALLIES = ("queued", "running", "succeeded", "failed", "stopped", "skipped", "lost")
LIST: Arguments[shapes.List, shapes.CheckedList] = Arguments(table(
    Field(
        "state", "choice", "Only those in this state.",
        choices=(*UNFINISHED, "finished", "unfinished"),
        details="Lists only the work in this state. `unfinished` is any state except `finished`.",
    ),
    Field("name", "name", "Only those of this name.", details="Lists only the work of this name."),
    Field("limit", "integer", "How many at most.", 1, details="The most entries to list."),
    Field(
        "cursor", "word", "From the last result, for the next page.",
        details="The cursor of an earlier page, which gives the next page.",
    ),
))  # fmt: skip
TASK_FILTER = Field(
    "filter", "choice", "Only tasks under this count.", choices=TALLIES,
    details="Lists only the tasks that the batch's status counts under this name.",
)  # fmt: skip
MODE = Field(
    "mode", "choice", "Wait for all or for any (default {default}).",
    choices=("all", "any"), default="all",
    details="Whether a wait for several runs or batches ends when all have finished, or any has.",
)  # fmt: skip
MAX_RUNNING = Field(
    "max_running", "integer", "Runs and tasks at once in the workspace.", 1, MAX_U32,
    details="""The workspace's [running limit](../runs.md#the-running-limit): how many of its runs
    and tasks run at once, whichever process started them. The rest are `queued`.""",
)  # fmt: skip

PRUNE: Arguments[shapes.Prune, shapes.CheckedPrune] = Arguments(_core_table(
    "prune",
    Field(
        "older_than_s", "number", "Remove finished work and sessions this old (default {default}).",
        details="Removes the work that finished, and the sessions last used, this long ago.",
    ),
    Field(
        "max_bytes", "integer", "Then shrink the store to this size (default {default}).",
        details="Then shrinks the store to this size, oldest work first and output first.",
    ),
    Field(
        "keep_status_s", "number",
        "Keep statuses, keys and sessions this long regardless (default {default}). The size limit "
        "takes no younger output either, unless the disk is nearly full.",
        details="""Statuses, keys and sessions that are younger than this stay, whatever the other
        two limits say. `max_bytes` takes no younger output either, unless the disk is nearly
        full.""",
    ),
    Field("dry_run", "boolean", "Only say what would be removed."),
))  # fmt: skip
