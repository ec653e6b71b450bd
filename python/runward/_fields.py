"""Every argument, defined once. Validation, MCP schemas and flags are all made from these."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from runward import _native
from runward._errors import InvalidArgumentError, LimitExceededError

Kind: TypeAlias = Literal[
    "text", "data", "word", "name", "pattern", "argv", "names", "words", "env",
    "signal", "port", "url_path", "boolean", "number", "integer", "choice",
    "label", "values", "pool", "paths", "ports",
]  # fmt: skip

_NAME = re.compile(r"(?![rba]-[0-9a-f]{12}\Z)[A-Za-z0-9_][A-Za-z0-9_.-]*\Z")
MAX_U32 = 2**32 - 1
PATH_MAX = 4096
CACHES = "@caches"
_MOST_PATHS = 1000
_MOST_AT_ONCE = 100_000
_MOST_LABELS_CHARS = 1 << 20


class Field(NamedTuple):
    name: str
    kind: Kind
    help: str
    minimum: float = 0
    maximum: float = 2**53
    choices: tuple[str, ...] = ()

    def check(self, value: object) -> Any:
        """Returns the value as it goes into a request, or raises an error that names the field."""
        return _CHECKS[self.kind](self, value)

    def refuse(self, value: object, wanted: str, hint: str = "") -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.name} must be {wanted}, not {value!r:.80}", hint)


def table(*fields: Field) -> dict[str, Field]:
    return {field.name: field for field in fields}


def check_all(fields: Mapping[str, Field], given: Mapping[str, object]) -> Any:
    """Checks each value, and leaves out those that are None. The result's type is the table's."""
    checked = {}
    for name, value in given.items():
        field = fields.get(name)
        if field is None:
            raise unknown_argument(name, fields)
        if value is not None:
            checked[name] = field.check(value)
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


def _data(field: Field, value: object) -> str:
    # No value is quoted in these errors: it may be a secret.
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if not isinstance(value, str):
        raise InvalidArgumentError(f"{field.name} must be text, not {type(value).__name__}")
    if not value.isascii():
        try:
            value.encode("utf-8", "surrogateescape")
        except UnicodeEncodeError as error:
            message = f"{field.name} has half of a surrogate pair at position {error.start}"
            raise InvalidArgumentError(message, "Pass valid text, or bytes.") from None
    return value


def _text(field: Field, value: object) -> str:
    text = _data(field, os.fspath(value) if isinstance(value, os.PathLike) else value)
    if "\0" in text:
        hint = "No program can be given one in an argument, a path or a variable; use input."
        raise InvalidArgumentError(f"{field.name} contains a NUL character", hint)
    return text


def _bounded(field: Field, value: object, limit: int) -> str:
    if not isinstance(value, str) or not value:
        raise field.refuse(value, "text that is not empty")
    if len(value) > limit:
        raise LimitExceededError(f"{field.name} is longer than {limit} characters", "Shorten it.")
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise field.refuse(value, "valid Unicode")
    return value


def _word(field: Field, value: object) -> str:
    return _bounded(field, value, int(min(field.maximum, _native.MAX_PATTERN_CHARS)))


def _name(field: Field, value: object) -> str:
    name = _bounded(field, value, _native.MAX_NAME_CHARS)
    if not _NAME.match(name):
        hint = "Use letters, digits and _, then also . and -, and nothing that looks like an id."
        raise field.refuse(value, "a name", hint)
    return name


def _label(field: Field, value: object) -> str:
    label = _bounded(field, value, _native.MAX_LABEL_CHARS)
    if not label.isprintable() and re.search("[\0-\x1f\x7f-\x9f]", label):
        raise field.refuse(value, "one line with no control characters")
    return label


def _values(field: Field, value: object) -> dict[str, object]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise field.refuse(value, "a mapping of names to values, as in {'seed': 1}")
    values = dict(value)
    try:
        text = json.dumps(values, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        hint = "Give text, finite numbers, booleans, None, and lists and mappings of those."
        raise InvalidArgumentError(f"{field.name} is not JSON: {error}", hint) from None
    if len(text) > _MOST_LABELS_CHARS:
        raise LimitExceededError(f"{field.name} is over 1 MiB", "Keep large values in a file.")
    return values


def _pool(field: Field, value: object) -> dict[str, list[str]]:
    if not isinstance(value, Mapping) or not value:
        raise field.refuse(value, "variables with their values, as in {'GPU': ['0', '1']}")
    _env(field, dict.fromkeys(value, ""))

    pool = {}
    for name, values in value.items():
        own = field._replace(name=f"{field.name}[{name!r}]")
        items = _items(own, values)
        texts = [_text(own, str(item) if type(item) is int else item) for item in items]
        pool[_word(field, name)] = texts
    if len(sizes := set(map(len, pool.values()))) > 1 or 0 in sizes:
        hint = "A task gets the values at one position, so give each variable as many."
        raise InvalidArgumentError(f"{field.name} has an empty list, or lists of two sizes", hint)
    return pool


def _items(field: Field, value: object) -> Iterable[object]:
    if not isinstance(value, list | tuple):
        raise field.refuse(value, "a list")
    return value


def _argv(field: Field, value: object) -> list[str]:
    if isinstance(value, str | bytes):
        hint = "Give one item for each word, or give the whole line as command."
        raise field.refuse(value, "a list", hint)
    words = [
        word if type(word) is str and word.isascii() and "\0" not in word else _text(field, word)
        for word in _items(field, value)
    ]
    if not words or not words[0]:
        raise InvalidArgumentError(
            f"{field.name} names no program", "Its first item is the program."
        )
    return words


def _names(field: Field, value: object) -> list[str]:
    # An unnamed task is called by its index, which people write as a number.
    return [
        _label(field, str(item) if type(item) is int else item) for item in _items(field, value)
    ]


def _paths(field: Field, value: object) -> list[str]:
    paths = [_text(field, item) for item in _items(field, value)]
    if len(paths) > _MOST_PATHS or any(len(path) > PATH_MAX for path in paths):
        message = f"{field.name} takes at most {_MOST_PATHS} paths of {PATH_MAX} characters"
        raise LimitExceededError(message, "Name the directory that holds them.")
    if odd := [
        path for path in paths if not path or (path[0] == "@" and path not in field.choices)
    ]:
        known = "".join(f", or {each}" for each in field.choices)
        raise field.refuse(odd[0], f"a list of paths{known}", "Write ./@name for a file so named.")
    return paths


def _env(field: Field, value: object) -> list[str]:
    if not isinstance(value, Mapping):
        raise InvalidArgumentError(f"{field.name} must map names to text, as in {{'A': '1'}}")
    entries = []
    for key, content in value.items():
        name = _text(field, key)
        if not name or "=" in name:
            raise InvalidArgumentError(f"{field.name} has a name that is empty or contains '='")
        entries.append(f"{name}={_text(field._replace(name=f'{field.name}[{name!r}]'), content)}")
    return sorted(entries)


def _signal(field: Field, value: object) -> str:
    """`SIGINT` for `int`, `INT`, `SIGINT`, `2` or `signal.SIGINT`."""
    import signal

    word = str(value).upper() if isinstance(value, str | int) else ""
    for number in signal.Signals:
        spellings = (number.name, number.name.removeprefix("SIG"), str(number.value))
        if word in spellings and number.name in _native.SIGNALS:
            return number.name
    hint = "Use a name such as SIGINT, SIGHUP or SIGUSR1."
    raise InvalidArgumentError(f"unknown signal {value!r:.80} for {field.name}", hint)


def _port(field: Field, value: object) -> int | str:
    if value == "auto":
        return "auto"
    if isinstance(value, str):
        if not (value.isascii() and value.isdigit() and len(value) < 9):
            raise field.refuse(value, 'a number or "auto"')
        value = int(value)
    return _integer(field, value)


def _url_path(field: Field, value: object) -> str:
    path = _word(field, value)
    if not re.fullmatch("/[!-~]*", path):
        hint = "The host and the port are the run's own. Write a space as %20."
        raise field.refuse(value, "a path such as /health", hint)
    return path


def _boolean(field: Field, value: object) -> bool:
    if not isinstance(value, bool):
        raise field.refuse(value, "true or false")
    return value


def _number(field: Field, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise field.refuse(value, "a number")
    if not field.minimum <= value <= field.maximum:
        if isinstance(value, float) and not math.isfinite(value):
            raise field.refuse(value, "a finite number", "Leave it out for none.")
        bound = (
            f"least {field.minimum:.15g}" if value < field.minimum else f"most {field.maximum:.16g}"
        )
        raise field.refuse(value, f"at {bound}")
    return float(value)


def _integer(field: Field, value: object) -> int:
    number = _number(field, value)
    if not number.is_integer():
        raise field.refuse(value, "a whole number")
    return int(number)


def _choice(field: Field, value: object) -> str:
    if value not in field.choices:
        raise field.refuse(value, f"one of {', '.join(field.choices)}")
    return str(value)


_CHECKS: dict[Kind, Callable[[Field, object], Any]] = {
    "text": _text,
    "data": _data,
    "word": _word,
    "name": _name,
    "label": _label,
    "values": _values,
    "pool": _pool,
    "pattern": _word,
    "argv": _argv,
    "names": _names,
    "words": lambda field, value: [
        _word(field._replace(maximum=300), item) for item in _items(field, value)
    ],
    "paths": _paths,
    "ports": lambda field, value: sorted({_integer(field, item) for item in _items(field, value)}),
    "env": _env,
    "signal": _signal,
    "port": _port,
    "url_path": _url_path,
    "boolean": _boolean,
    "number": _number,
    "integer": _integer,
    "choice": _choice,
}

#: What describes a program and its supervision, for a run, a task and a batch's defaults alike.
PROGRAM = table(
    Field("argv", "argv", "Program and arguments, run with no shell. Give this or command."),
    Field("command", "text", "A line for bash -c. Give this or argv."),
    Field("cwd", "text", "Working directory."),
    Field("env", "env", "Variables laid over the inherited ones."),
    Field("env_file", "text", "A dotenv file, read at each start, beneath env."),
    Field("clear_env", "boolean", "Inherit no variables."),
    Field("name", "name", "A name usable as its id."),
    Field("timeout_s", "number", "End the tree after this long; 0 for never."),
    Field(
        "kill_after_s", "number", f"From TERM to KILL (default {_native.DEFAULT_KILL_AFTER_S:g})."
    ),
    Field("idle_timeout_s", "number", "End the tree after this long without output."),
    Field(
        "lifetime", "choice", "owner: stop it when its starter ends.", choices=("detached", "owner")
    ),
    Field(
        "leftovers",
        "choice",
        "Descendants when it exits (default kill). keep: as a new run.",
        choices=("kill", "wait", "keep"),
    ),
    Field(
        "linger_s",
        "number",
        f"Time for descendants still working at its exit (default {_native.DEFAULT_LINGER_S:g}).",
    ),
    Field("stop_signal", "signal", "First signal of an ending (default SIGTERM)."),
    Field(
        "stop_order",
        "choice",
        "parents_first: one that handles the signal ends its own children.",
        choices=("together", "parents_first"),
    ),
    Field("merge_output", "boolean", "Both streams in stdout, in order."),
    Field("stdin", "choice", "pipe or pty to send input later.", choices=("closed", "pipe", "pty")),
    Field("input", "data", "Text fed at the start."),
    Field(
        "rows",
        "integer",
        f"pty height (default {_native.DEFAULT_ROWS}).",
        2,
        _native.MAX_TERMINAL_CELLS,
    ),
    Field(
        "cols",
        "integer",
        f"pty width (default {_native.DEFAULT_COLS}).",
        2,
        _native.MAX_TERMINAL_CELLS,
    ),
    Field(
        "max_output_bytes",
        "integer",
        f"Head and tail kept per stream (default {_native.DEFAULT_MAX_OUTPUT_BYTES >> 20} MiB).",
    ),
    Field("max_memory_mb", "number", "Memory limit for the tree, MiB.", 1),
    Field("max_cpu_s", "number", "CPU time limit for the tree.", 0.01),
    Field("max_processes", "integer", "Processes at once in the tree.", 1, MAX_U32),
    Field("max_file_mb", "number", "Size limit for any one file, MiB.", 0.001, 2**40),
    Field("no_network", "boolean", "Forbid IP sockets."),
    Field("allow_ports", "ports", "With no_network: TCP ports still allowed.", 1, 65_535),
    Field("sandbox", "boolean", "Write only beneath cwd, and read no credentials."),
    Field("writable", "paths", "More that a sandbox may write, or @caches.", choices=(CACHES,)),
    Field("hidden", "paths", "More that a sandbox may not read."),
)

#: Each is also the name of the capability that it needs.
ENFORCED = ("max_memory_mb", "max_cpu_s", "max_processes", "no_network", "allow_ports", "sandbox")

#: What keeps a single run up. A task has its batch's `retries` instead.
SERVICE = table(
    Field(
        "restart",
        "choice",
        "Start it again when it ends.",
        choices=("never", "on_failure", "always"),
    ),
    Field("restart_delay_s", "number", "Before a restart (default 0.5); doubles up to 30."),
    Field("max_restarts", "integer", "In a row, before giving up (default 5).", 0, MAX_U32 - 1),
    Field("port", "port", "A number or auto, given as $PORT; ready needs it listening.", 1, 65_535),
    Field("ready_output", "pattern", "Ready once this regex is printed."),
    Field("ready_http", "url_path", "Ready once this path on its port gives 2xx or 3xx."),
    Field("ready_command", "text", "Ready once this command exits 0."),
    Field("ready_timeout_s", "number", "Unhealthy if not ready by then (default 60)."),
    Field("health_http", "url_path", "Like ready_http, repeated; unhealthy after 3 failures."),
    Field("health_command", "text", "Like ready_command, repeated."),
    Field("health_interval_s", "number", "Between health checks (default 10).", 0.01),
    Field("stop_command", "text", "Run before the tree is ended, for work held elsewhere."),
)
#: The fields whose value is a line for the shell, beside the run's own program.
SIDE_COMMANDS = ("ready_command", "health_command", "stop_command")

WORKSPACE = Field("workspace", "name", "Namespace for names, keys and lists.")
TARGET = Field("target", "word", "Where it runs (default local).", maximum=_native.MAX_NAME_CHARS)
KEY = Field(
    "idempotency_key", "word", "A repeat with this key acts once.", maximum=_native.MAX_NAME_CHARS
)
REFERENCE = Field("id", "word", "A run's id or name, a batch's id, or BATCH_ID/TASK.")
PLACEMENT = table(WORKSPACE, TARGET, KEY)

SESSION = Field(
    "session", "name", "Begin with the directory and exports that this session's commands left."
)

RUN = PROGRAM | table(SESSION) | SERVICE | PLACEMENT
PRIORITY = Field("priority", "integer", "The highest starts first (default 0).", -(10**9), 10**9)
TASK = PROGRAM | table(
    Field("name", "label", "Any label. Its id is BATCH/NAME."),
    Field("depends_on", "names", "Tasks that must succeed first."),
    PRIORITY,
    Field("labels", "values", "Its own values, given back with its result."),
    Field("title", "text", "What lists show in place of its command."),
)

BATCH_OPTIONS = table(
    Field("concurrency", "integer", "Tasks at once (default: the CPUs).", 1, _MOST_AT_ONCE),
    Field("retries", "integer", "Further attempts for a failed task.", 0, 10_000),
    Field("retry_lost", "boolean", "Also retry lost tasks, which may have run."),
    Field("max_failures", "integer", "Skip the rest after this many failures.", 1, MAX_U32),
    Field("max_successes", "integer", "Skip the rest after this many successes.", 1, MAX_U32),
    Field(
        "halt", "choice", "now: at either maximum, also stop what runs.", choices=("soon", "now")
    ),
    Field("retry_delay_s", "number", "Before a task's next attempt; doubles up to 30."),
    Field("start_delay_s", "number", "The least time between two starts."),
    Field("pool", "pool", "A variable's values, of which each running task holds one alone."),
    Field("open", "boolean", "Wait for more tasks until it is closed."),
    PROGRAM["name"],
)
BATCH_DEFAULTS = {
    name: PROGRAM[name] for name in PROGRAM if name not in ("argv", "command", "name")
}
BATCH = BATCH_OPTIONS | BATCH_DEFAULTS | PLACEMENT

CLOSE = Field("close", "boolean", "Let an open batch finish once it is empty.")
ADD = table(CLOSE, KEY)
TUNE = table(
    Field("concurrency", "integer", "Tasks at once; 0 pauses.", 0, _MOST_AT_ONCE), CLOSE, PRIORITY
)
#: What a retry can change. All but `open` then hold for later retries too.
RETUNE = table(
    BATCH_OPTIONS["concurrency"]._replace(help="Tasks at once."),
    PROGRAM["timeout_s"]._replace(help="In place of every task's own; 0 for never."),
    BATCH_OPTIONS["max_failures"],
    BATCH_OPTIONS["open"],
)
RETRY = RETUNE | table(Field("tasks", "names", "Only these, by name."), KEY, PROGRAM["lifetime"])

CURSOR = Field("cursor", "word", "From the last result, for only what is new.")
WAITS = table(
    Field("wait_s", "number", "Longest wait; ends early when the run does."),
    Field("until_output", "pattern", "Also end the wait when this regex is printed."),
    Field("until_port", "integer", "...or when it listens on this TCP port.", 1, 65_535),
    Field("until_ready", "boolean", "...or when it is ready."),
    Field("until_quiet_s", "number", "...or after this long without output.", 0.001),
)
DEFAULT_MAX_BYTES = 6000
READ = table(
    CURSOR,
    Field(
        "view",
        "choice",
        "summary (default): both ends. tail: the end. page: all, in order. screen: of a pty.",
        choices=("summary", "tail", "page", "screen"),
    ),
    Field("grep", "pattern", "Regex: only matching lines, numbered, with context."),
    Field("max_bytes", "integer", f"Output budget (default {DEFAULT_MAX_BYTES}).", 1, 64 << 20),
)
POLL = WAITS | READ
INPUT = table(
    Field("text", "data", "Sent as it is; add \\n or the enter key to end a line."),
    Field("keys", "words", "Sent after text: enter, tab, escape, up, ctrl-c, f1..."),
    Field("eof", "boolean", "Then send end of file."),
    Field("signal", "signal", "Then signal the program's group, e.g. SIGINT."),
)
SEND = INPUT | {name: POLL[name] for name in POLL if name != "cursor"}

DEFAULT_GRACE_S = 5.0
STOP = table(
    Field("grace_s", "number", f"How long to wait for it to end (default {DEFAULT_GRACE_S:g})."),
    Field("kill_after_s", "number", "From TERM to KILL; 0 kills at once."),
    Field("signal", "signal", "In place of its stop_signal."),
    KEY,
)

DEFAULT_RESTART_GRACE_S = 30.0
RESTART = table(
    Field("grace_s", "number", f"How long to wait for it (default {DEFAULT_RESTART_GRACE_S:g}).")
)

UNFINISHED = ("queued", "running", "stopping")
TALLIES = ("queued", "running", "succeeded", "failed", "stopped", "skipped", "lost")
LIST = table(
    Field(
        "state",
        "choice",
        "Only those in this state.",
        choices=(*UNFINISHED, "finished", "unfinished"),
    ),
    Field("name", "name", "Only those of this name."),
    Field("limit", "integer", "How many at most.", 1),
    CURSOR._replace(help="From the last result, for the next page."),
)
TASK_FILTER = Field("filter", "choice", "Only tasks under this count.", choices=TALLIES)
MAX_RUNNING = Field(
    "max_running", "integer", "Runs and tasks at once in the workspace.", 1, MAX_U32
)
PRUNE = table(
    Field("older_than_s", "number", "Remove finished work older than this (default 14 days)."),
    Field("max_bytes", "integer", "Then shrink the store to this size (default 5 GiB)."),
    Field(
        "keep_status_s", "number", "Keep statuses and keys this long regardless (default a day)."
    ),
    Field("dry_run", "boolean", "Only say what would be removed."),
)
MODE = Field("mode", "choice", "Wait for all (the default) or any.", choices=("all", "any"))
