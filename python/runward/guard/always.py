"""`approve --always`: the rule that would allow a request, and adding it to the settings."""

from __future__ import annotations

import codecs
import json
import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from runward._decoding import encoding_of
from runward._errors import Error, InvalidArgumentError
from runward._files import publish, storing
from runward._settings import parse_settings
from runward.guard.audit import AuditLog
from runward.guard.files import locked
from runward.guard.launch import Launch
from runward.guard.policy import Policy, Rule, read_policy

_SUBCOMMAND_WORDS = 2


class Offer(NamedTuple):
    """An allow rule for a program."""

    program: str
    args: Sequence[str]
    target: str

    def describe(self) -> str:
        words = " ".join(_shown(word) for word in (self.program, *self.args))
        place = "" if self.target == "local" else f" on {self.target}"
        return f"{words}{place}, with any {'further ' if self.args else ''}arguments"

    def as_toml(self) -> str:
        values = {"decision": "allow", **self._asdict()}
        lines = (f"{name} = {_toml(value)}\n" for name, value in values.items() if value)
        return "[[policy.rules]]\n" + "".join(lines)


def _shown(word: str) -> str:
    return shlex.quote(word) if word.isascii() and word.isprintable() else json.dumps(word)


def _toml(value: object) -> str:
    # JSON's escapes are TOML's, except for surrogate pairs, and for DEL, which JSON leaves raw.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


def first_arguments(arguments: Sequence[str]) -> list[str]:
    """Any leading options, and then up to two words: `run build`, `-m pytest`, `status`."""
    taken: list[str] = []
    words = 0
    for argument in arguments:
        is_option = argument.startswith("-")
        if words == _SUBCOMMAND_WORDS or (is_option and words):
            break
        taken.append(argument)
        words += not is_option
    return taken


def offer_for(policy: Policy, launch: Launch, target: str) -> Offer | str:
    """The rule under which `launch` would ask nothing, or else why there is none."""
    if launch.word is None:
        remedy = "" if policy.plain_commands else " (plain_commands = true makes simple ones argv)"
        return f"it is a shell command{remedy}"
    if launch.doubt is not None:
        return launch.doubt
    if launch.runs_its_arguments:
        return "its program runs whatever it is given"

    args = first_arguments(launch.arguments)
    if re.search("[\ud800-\udfff]", "".join([launch.path or launch.word, *args])):
        return "its words are not all UTF-8"
    names = [launch.word] if launch.directory is None else [os.path.basename(launch.word)]
    for program in filter(None, [*names, launch.path]):
        rule = Rule(0, "allow", program, None, target, tuple(args))
        if rule.resolved().verdict_on(launch):
            return Offer(program, args, target)
    return "its program was not found"


def add_rule(home: str, offer: Offer) -> str:
    """Appends it in the file's own encoding and line endings, and returns the file's path."""
    with locked(os.path.join(home, "guard", "settings.lock")):
        path = os.path.join(home, "config.toml")
        with storing(path), open(path, "rb") as file:
            content = file.read()
        read_policy(parse_settings(path, content))

        content += _encoded_as(content, f"\n\n{offer.as_toml()}")
        try:
            read_policy(parse_settings(path, content))
        except Error as error:
            hint = f"Nothing was changed. Add a rule by hand for {offer.describe()}."
            raise InvalidArgumentError(f"the rule cannot be added: {error.message}", hint) from None

        # The file may be a link into a repository of the owner's settings.
        publish(os.path.realpath(path), content)
    AuditLog(home).write(
        operation="settings", decision="added", by="owner", reason=offer.describe()
    )
    return path


def _encoded_as(content: bytes, addition: str) -> bytes:
    encoding = encoding_of(content)
    text = content.decode(encoding)
    ending = found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"
    if text.endswith(ending):
        addition = addition.removeprefix("\n")

    # The encodings that go with a mark would write another, and in this machine's order.
    encoding = encoding.removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if content.startswith(codecs.BOM_LE) else "-be"
    return addition.replace("\n", ending).encode(encoding)
