"""A field, and the check of each kind of value."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from typing import Any, Literal, NamedTuple, TypeAlias

from runward import _native
from runward._base.errors import InvalidArgumentError, LimitExceededError

Kind: TypeAlias = Literal[
    "text", "data", "word", "name", "pattern", "argv", "names", "words", "env",
    "signal", "port", "url_path", "boolean", "number", "integer", "choice",
    "label", "values", "pool", "paths", "ports", "variables", "hosts", "files", "modules",
]  # fmt: skip

_NAME = re.compile(r"(?![rba]-[0-9a-f]{12}\Z)[A-Za-z0-9_][A-Za-z0-9_.-]*\Z")
MAX_U32 = 2**32 - 1
PATH_MAX = 4096
_MAX_PATHS = 1000
_MAX_WORDS = 1000
_HOST_NAME = r"(\*\.)?([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}"
_MAX_LABELS_CHARS = 1 << 20
MAX_FILES_BYTES = 4 << 20
_MAX_FILES = 1000
_MAX_FILE_NAME_BYTES = 255
#: For showing a default: the end of a field's name, and a unit's size and name.
_UNITS = (("_bytes", 1 << 30, "GiB"), ("_bytes", 1 << 20, "MiB"), ("_s", 86_400, "day"))


class Implied(StrEnum):
    """A choice that runward makes for a field that the caller left out. No caller can name one."""

    #: As `lifetime="owner"`, except that kept leftovers outlive the owner.
    FOREGROUND = "foreground"


#: The lifetimes of work that ends with the process that started it.
OWNED = frozenset({"owner", Implied.FOREGROUND})


class Field(NamedTuple):
    """One argument or setting. `kind` decides its type and its check."""

    name: str
    kind: Kind
    #: One short line, for `--help` and for MCP schemas. `{default}` stands for the default.
    help: str
    minimum: float = 0
    maximum: float = 2**53
    choices: tuple[str, ...] = ()
    #: The value that applies when none is given, if that is a fixed value.
    default: Any = None
    #: The long help, in Markdown, for the reference pages and the typed keywords.
    details: str = ""

    @property
    def summary(self) -> str:
        """The short help, with the default filled in."""
        if "{default}" not in self.help:
            return self.help
        return self.help.replace("{default}", self.shown_default)

    @property
    def shown_default(self) -> str:
        value = self.default
        if value is None:
            raise ValueError(f"{self.name} has no default to show")
        if isinstance(value, bool):
            return "true" if value else "false"
        if isinstance(value, str):
            return value

        for suffix, size, unit in _UNITS:
            if self.name.endswith(suffix) and value >= size and value % size == 0:
                plural = "s" if unit == "day" and value > size else ""
                return f"{value // size:g} {unit}{plural}"
        return f"{value:g}"

    def check(self, value: object) -> Any:
        """Returns the value as it goes into a request, or raises an error that names the field."""
        return _CHECKS[self.kind](self, value)

    def refuse(self, value: object, wanted: str, hint: str = "") -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.name} must be {wanted}, not {value!r:.80}", hint)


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
    if len(text) > _MAX_LABELS_CHARS:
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
    if len(paths) > _MAX_PATHS or any(len(path) > PATH_MAX for path in paths):
        message = f"{field.name} takes at most {_MAX_PATHS} paths of {PATH_MAX} characters"
        raise LimitExceededError(message, "Name the directory that holds them.")
    if odd := [
        path for path in paths if not path or (path[0] == "@" and path not in field.choices)
    ]:
        known = "".join(f", or {each}" for each in field.choices)
        raise field.refuse(odd[0], f"a list of paths{known}", "Write ./@name for a file so named.")
    return paths


def _word_set(field: Field, value: object) -> list[str]:
    words = {_word(field._replace(maximum=255), item) for item in _items(field, value)}
    if len(words) > _MAX_WORDS:
        raise LimitExceededError(f"{field.name} takes at most {_MAX_WORDS} items", "Give fewer.")
    return sorted(words)


def _variables(field: Field, value: object) -> list[str]:
    names = _word_set(field, value)
    if any("=" in name for name in names):
        # What follows the sign may be a secret, so it is not quoted.
        raise InvalidArgumentError(f"{field.name} takes names alone", "Give a value in env.")
    if odd := [name for name in names if not re.fullmatch(r"[\w.-]+", name)]:
        hint = "Give one item for each name, with no $ and no wildcard."
        raise field.refuse(odd[0], "a list of variables' names", hint)
    return names


def _modules(field: Field, value: object) -> list[str]:
    """In the order given, which is that of their imports."""
    names = list(dict.fromkeys(_bounded(field, item, 255) for item in _items(field, value)))
    if len(names) > _MAX_WORDS:
        raise LimitExceededError(f"{field.name} takes at most {_MAX_WORDS} items", "Give fewer.")
    if odd := [name for name in names if not all(map(str.isidentifier, name.split(".")))]:
        hint = "Give one item for each module, written as after `import`, such as scipy.stats."
        raise field.refuse(odd[0], "a list of modules' names", hint)
    return names


def _hosts(field: Field, value: object) -> list[str]:
    return sorted({_host(field, word) for word in _word_set(field, value)})


def _host(field: Field, word: str) -> str:
    """In one spelling: lower case, no final dot, and an IPv6 address short and with no brackets."""
    import ipaddress

    host = word.lower().removesuffix(".")
    if word == "*" or re.fullmatch(_HOST_NAME, host):
        return host
    try:
        return str(ipaddress.IPv6Address(host.removeprefix("[").removesuffix("]")))
    except ValueError:
        hint = (
            "Write example.com, *.example.com, an IP address or *, with no scheme, port or path."
            " Write an international name in its xn-- form."
        )
        raise field.refuse(word, "a list of hosts", hint) from None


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


def _files(field: Field, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        message = f"{field.name} must map paths to text, as in {{'main.py': 'print(1)'}}"
        raise InvalidArgumentError(message)
    if len(value) > _MAX_FILES:
        raise too_much_in_files()

    files, size = {}, 0
    for key, content in value.items():
        name = _file_name(field, key)
        if name in files:
            raise InvalidArgumentError(f"{field.name} has {name!r:.80} twice", "Give it once.")
        text = files[name] = _data(field._replace(name=f"{field.name}[{name!r:.80}]"), content)
        size += len(text if text.isascii() else text.encode("utf-8", "surrogateescape"))
        if size > MAX_FILES_BYTES:
            raise too_much_in_files()

    folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
    if both := sorted(folders & files.keys()):
        message = f"{field.name} has {both[0]!r:.80} both as a file and as a directory"
        raise InvalidArgumentError(message, "Rename one of them.")
    return dict(sorted(files.items()))


def too_much_in_files() -> LimitExceededError:
    message = f"files takes at most {_MAX_FILES} files, with {MAX_FILES_BYTES >> 20} MiB in all"
    return LimitExceededError(message, "Have the program read large data by its absolute path.")


def _file_name(field: Field, key: object) -> str:
    """A relative path in one spelling, which cannot lead out of the directory."""
    named = field._replace(name=f"a name in {field.name}")
    name = _bounded(named, os.fspath(key) if isinstance(key, os.PathLike) else key, 1000)
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name[0] == "/" or ".." in parts or name.rpartition("/")[2] in ("", ".") or "\0" in name:
        hint = "Write a name such as main.py or tests/test_a.py, with no .. in it."
        raise named.refuse(name, "a file's path inside the scratch directory", hint)
    if any(len(part.encode()) > _MAX_FILE_NAME_BYTES for part in parts):
        message = f"{named.name} has a part that is longer than {_MAX_FILE_NAME_BYTES} bytes"
        raise LimitExceededError(message, "Shorten it.")
    return "/".join(parts)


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
    if isinstance(value, Implied):
        return value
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
    "variables": _variables,
    "hosts": _hosts,
    "modules": _modules,
    "ports": lambda field, value: sorted({_integer(field, item) for item in _items(field, value)}),
    "env": _env,
    "files": _files,
    "signal": _signal,
    "port": _port,
    "url_path": _url_path,
    "boolean": _boolean,
    "number": _number,
    "integer": _integer,
    "choice": _choice,
}
