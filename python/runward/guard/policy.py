"""`[policy]` in the settings, and the decision that it gives for a launch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from runward._fields import MAX_U32, TARGET, Field, table
from runward._settings import Section
from runward.guard.launch import Launch, find_program

Decision: TypeAlias = Literal["allow", "ask", "deny"]

#: From the most lenient to the strictest.
_DECISIONS = ("allow", "ask", "deny")
_SETTINGS = table(
    Field("default", "choice", "The decision where no rule applies.", choices=_DECISIONS),
    Field("allow_shell", "boolean", "False denies `command`, and shells given as `argv`."),
    Field("stop", "choice", "Whether stops and signals need approval.", choices=("allow", "ask")),
    Field("max_unfinished", "integer", "Unfinished runs and tasks of one account.", 1, MAX_U32),
    Field(
        "approval_expiry_s", "number", "How long a request waits, and a yes lasts.", 0.1, 604_800
    ),
    Field("elicitation", "boolean", "Let the client's user answer in place of the owner."),
)
_RULE = table(
    Field("decision", "choice", 'Add decision = "allow", "ask" or "deny".', choices=_DECISIONS),
    Field("program", "text", "A name on the server's PATH, or an absolute path."),
    Field("directory", "text", "An absolute directory, with all that is beneath it."),
    TARGET,
)


class Verdict(NamedTuple):
    decision: Decision
    reason: str


def strictest(verdicts: Iterable[Verdict]) -> Verdict:
    """The first of those whose decision is the strictest."""
    return max(verdicts, key=lambda verdict: _DECISIONS.index(verdict.decision))


@dataclass(frozen=True)
class Rule:
    """A rule that allows applies only where it surely does; any other wherever it might."""

    number: int
    decision: Decision
    program: str | None = None
    directory: str | None = None
    target: str | None = None

    def resolved(self) -> _ResolvedRule:
        """Links are followed for each request, as they may have changed since the last."""
        file = self.program and find_program(self.program, _absolute_search_path(), "/")
        return _ResolvedRule(self, file, self.directory and os.path.realpath(self.directory))


def _absolute_search_path() -> str | None:
    path = os.environ.get("PATH")
    return path and ":".join(filter(os.path.isabs, path.split(":")))


class _ResolvedRule(NamedTuple):
    rule: Rule
    file: str | None
    directory: str | None

    def applies(self, launch: Launch) -> bool:
        return self._covers_directory(launch) and self._covers_program(launch)

    def _covers_directory(self, launch: Launch) -> bool:
        if self.directory is None:
            return True
        if launch.directory is None:
            return self.rule.decision != "allow"
        return os.path.commonpath([self.directory, launch.directory]) == self.directory

    def _covers_program(self, launch: Launch) -> bool:
        if self.rule.program is None:
            return True
        name = os.path.basename(self.rule.program)
        if self.rule.decision != "allow":
            return name in launch.names or launch.mentions(name) or self._is_file_of(launch)
        # One file can be many programs, chosen by the name that it is called by.
        is_called_so = os.path.basename(launch.word or "") == name
        return is_called_so and launch.doubt is None and self._is_file_of(launch)

    def _is_file_of(self, launch: Launch) -> bool:
        try:
            return bool(
                self.file and launch.program and os.path.samefile(self.file, launch.program)
            )
        except OSError:
            return False


@dataclass(frozen=True)
class Policy:
    default: Decision = "allow"
    rules: tuple[Rule, ...] = ()
    allow_shell: bool = True
    stop: Decision = "allow"
    max_unfinished: int | None = None
    approval_expiry_s: float = 600
    elicitation: bool = False

    @property
    def allows_everything(self) -> bool:
        return self.default == "allow" and self.allow_shell and not self.rules

    @property
    def allows_by_program(self) -> bool:
        return any(rule.program and rule.decision == "allow" for rule in self.rules)

    def judge(self, launches: Sequence[Launch], target: str) -> tuple[Verdict, int]:
        """The strictest verdict among the launches, and the position of the first that gets it."""
        rules = [rule.resolved() for rule in self.rules if rule.target in (None, target)]
        verdicts = {launch: self._judge(launch, rules) for launch in dict.fromkeys(launches)}
        if not verdicts:
            return Verdict("allow", "there is nothing to run"), 0
        worst = strictest(verdicts.values())
        return worst, next(at for at, launch in enumerate(launches) if verdicts[launch] == worst)

    def _judge(self, launch: Launch, rules: Sequence[_ResolvedRule]) -> Verdict:
        if launch.is_shell and not self.allow_shell:
            return Verdict("deny", "shell commands are forbidden; give a program as argv")
        verdicts = [
            Verdict(each.rule.decision, f"rule {each.rule.number} says {each.rule.decision}")
            for each in rules
            if each.applies(launch)
        ]
        if verdicts:
            return strictest(verdicts)
        reason = f"the default is {self.default}"
        doubt = "it is a shell command" if launch.word is None else launch.doubt
        if doubt and self.default != "allow" and self.allows_by_program:
            reason += f", and no rule for a program can allow it because {doubt}"
        return Verdict(self.default, reason)


def read_policy(settings: Section) -> Policy:
    section = settings.section("policy")
    values = section.read(_SETTINGS, tables=["rules"])
    targets = ["local", *settings.section("targets").values]
    rules = enumerate(section.sections("rules"), 1)
    return Policy(**values, rules=tuple(_read_rule(*each, targets) for each in rules))


def _read_rule(number: int, section: Section, targets: Sequence[str]) -> Rule:
    values = section.read(_RULE, required=["decision"])
    if len(values) == 1:
        hint = "Give program, directory or target, or set the default instead."
        raise section.mistake(None, "this rule has no condition", hint)
    if values.get("target", "local") not in targets:
        problem = f"there is no target {values['target']!r}"
        raise section.mistake("target", problem, f"Known ones: {', '.join(targets)}.")
    for key in values.keys() & {"program", "directory"}:
        path = values[key] = os.path.expanduser(values[key])
        is_name = key == "program" and "/" not in path and len(path.split()) == 1
        # Such a rule would match nothing, and one that denies would then fall open.
        is_pattern = not set("*?$").isdisjoint(path) or path != path.strip()
        has_arguments = key == "program" and " " in os.path.basename(path)
        if not (is_name or os.path.isabs(path)) or (
            (is_pattern or has_arguments) and not os.path.exists(path)
        ):
            hint = f"{_RULE[key].help} Wildcards, variables and arguments are not understood."
            raise section.mistake(key, f"{key} cannot be {path!r}", hint)
    return Rule(number, **values)
