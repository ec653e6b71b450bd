"""`[policy]` in the settings, and the decision that it gives for a launch."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Literal, NamedTuple, TypeAlias

from runward._client.project import find_project
from runward._guard.arguments import might_give
from runward._guard.bounds import SETTINGS as BOUND_SETTINGS
from runward._guard.bounds import Bounds, read_bounds
from runward._guard.launch import Launch, find_program, folders_of
from runward._guard.spelling import without_dots
from runward._model.fields import MAX_U32, TARGET, Field, table
from runward._targets.settings import Section

Decision: TypeAlias = Literal["allow", "ask", "deny"]

#: A Mac's disk usually ignores case, so `GIT` runs git, and `/users` is `/Users`.
_FILES_IGNORE_CASE = sys.platform == "darwin"
#: From the most lenient to the strictest.
_DECISIONS = ("allow", "ask", "deny")
SETTINGS = table(
    Field("default", "choice", "The decision where no rule applies.", choices=_DECISIONS),
    Field(
        "allow_shell", "boolean", "False denies `command`, and shells given as `argv`.",
        details="""`false` denies every `command`, and a shell that is given as `argv`, whatever the
        rules say.""",
    ),
    Field(
        "plain_commands", "boolean", "A command of plain words is judged and run as argv.",
        details="""A `command` of [plain words](policy-rules.md#plain-commands) is judged and run as
        `argv`.""",
    ),
    Field(
        "stop", "choice", "Whether stops and signals need approval.", choices=("allow", "ask"),
        details="""`ask` makes stops, signals and Ctrl-C need approval. No other setting holds a
        stop back.""",
    ),
    Field(
        "max_unfinished", "integer", "Unfinished runs and tasks of one account.", 1, MAX_U32,
        details="""How many unfinished runs and tasks one [account](../hosting.md#accounts) may have
        on each target. Without this key, accounts have a default cap and the owner has none. With
        it, the cap applies to the owner's tool calls too.""",
    ),
    Field(
        "approval_expiry_s", "number", "How long a request waits, and a yes lasts.", 0.1, 604_800,
        details="""How long a request waits for [approval](../approvals.md), and then how long its
        answer lasts.""",
    ),
    Field(
        "elicitation", "boolean", "Let the client's user answer in place of the owner.",
        details="""Lets [the client's user answer](../approvals.md#ask-the-clients-user-instead) in
        place of the owner.""",
    ),
)  # fmt: skip
RULE = table(
    Field(
        "decision", "choice", 'Add decision = "allow", "ask" or "deny".', choices=_DECISIONS,
        details="What happens to a call that the rule applies to.",
    ),
    Field(
        "program", "text", "A name on the server's PATH, or an absolute path, or a list.",
        details="A name on the server's `PATH` or an absolute path, or a list of them.",
    ),
    Field(
        "directory", "text", "An absolute directory with all beneath it, or a list.",
        details="""An absolute directory, or a list of them. It holds for a run whose `cwd` is there
        or beneath, with links and `..` resolved.""",
    ),
    Field(
        "project", "text", "The absolute directory at the top of a project.",
        details="""The absolute directory at the top of a project. That is one with a stack's file,
        or a git worktree, or else a run's `cwd` itself.""",
    ),
    Field(
        "exact", "boolean", "No further arguments, no input, and no variables but env_names.",
        details="""For a rule that allows a `program`. `args` are then all of its arguments. It must
        be given no input, and the call must set no variables except those in `env_names`.""",
    ),
    Field(
        "env_names", "words", "The variables that a call may set under an exact rule.",
        details="The variables that a call may set under an `exact` rule.",
    ),
    Field(
        "account", "text", "The sub claim of an OAuth token.",
        details="""The rule judges the calls of this account, which is the `sub` claim of an OAuth
        token.""",
    ),
    Field(
        "owner", "boolean", "Write owner = true for calls over stdio or with the bearer token.",
        details="""With `true`, the rule judges the calls over stdio or with the bearer token. A
        rule with neither `owner` nor `account` judges everybody's calls.""",
    ),
    TARGET._replace(details="The name of a target, or `local`."),
)  # fmt: skip
#: A rule's further key. `_read_args` checks it, since what it may hold depends on the decision.
RULE_ARGS = Field(
    "args", "words", 'Give one item for each word, as in ["stash", "drop"].',
    details='The first arguments of `program`, one item for each word, as in `["stash", "drop"]`.',
)  # fmt: skip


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
    args: tuple[str, ...] = ()
    project: str | None = None
    exact: bool = False
    env_names: frozenset[str] = frozenset()
    #: Whose calls it judges, with None for the owner. Empty for everybody's.
    accounts: tuple[str | None, ...] = ()
    #: The agent's host whose rule this is. None for a rule in the settings.
    host: str | None = None

    @property
    def name(self) -> str:
        return f"{self.host}'s rule" if self.host else f"rule {self.number}"

    def resolved(self) -> _ResolvedRule:
        """Links are followed for each request, as they may have changed since the last."""
        folders = [str(PurePath(each)) for each in folders_of(os.environ.get("PATH"))]
        folders = list(filter(os.path.isabs, folders))
        file = self.program and find_program(self.program, ":".join(folders), "/")[1]
        directory = self.directory and os.path.realpath(self.directory)
        places = {self.program, file, self.program and without_dots(self.program)}
        return _ResolvedRule(self, file, directory, folders, places)


class _ResolvedRule(NamedTuple):
    rule: Rule
    file: str | None
    directory: str | None
    #: Of the server's own PATH.
    folders: list[str]
    #: The spellings of the program that the owner is taken to mean.
    places: set[str | None]

    def verdict_on(self, launch: Launch) -> Verdict | None:
        rule = self.rule
        covers = (
            self._covers_arguments,
            self._covers_directory,
            self._covers_program,
            self._covers_project,
        )
        if not all(each(launch) for each in covers):
            return None
        reason = f"{rule.name} says {rule.decision}"
        reason += f" for {' '.join([rule.program, *rule.args])}" if rule.program else ""
        reason += f" in {rule.directory}" if rule.directory else ""
        reason += f" in the project {rule.project}" if rule.project else ""
        if (
            (rule.directory or rule.project)
            and launch.directory is None
            and rule.decision != "allow"
        ):
            reason += ", and on another machine any directory might be the one that it names"
        return Verdict(rule.decision, reason)

    def near_miss(self, launch: Launch) -> str | None:
        """Why this rule does not allow a launch of a program that has the name which it gives."""
        rule, program = self.rule, self.rule.program
        if rule.decision != "allow" or program is None or self._covers_program(launch):
            return None
        if os.path.basename(launch.word or "") != os.path.basename(program):
            return None

        if launch.directory is None and rule.target is None:
            why = "the rule names no target, so it is for this machine only"
        elif launch.directory is None:
            why = f"on another machine the program must be called exactly {program}"
        elif self.file is not None and os.path.isabs(program):
            why = f"the program must be called by the path {program}"
        elif self.file is not None:
            why = f"the rule is for the {program} on the server's PATH, and this is another"
        elif os.path.isabs(program):
            why = f"there is no program at {program}"
        else:
            why = f"{program} is not on the server's PATH, so the rule needs its absolute path"
        return f"rule {rule.number} does not allow it because {why}"

    def _covers_arguments(self, launch: Launch) -> bool:
        args = self.rule.args
        if self.rule.exact:
            sets_no_other = launch.env_names <= self.rule.env_names
            return launch.arguments == args and sets_no_other and not launch.has_input
        if self.rule.decision == "allow" or not args:
            return launch.arguments[: len(args)] == args
        return might_give(launch, os.path.basename(self.rule.program or ""), args)

    def _spelled(self, path: str) -> str:
        """A rule that asks or denies covers each spelling that may lead to the same file."""
        return path.casefold() if _FILES_IGNORE_CASE and self.rule.decision != "allow" else path

    def _holds(self, top: str, directory: str) -> bool:
        top = self._spelled(top)
        return os.path.commonpath([top, self._spelled(directory)]) == top

    def _covers_directory(self, launch: Launch) -> bool:
        if self.directory is None:
            return True
        if launch.directory is None:
            return self.rule.decision != "allow"
        return self._holds(self.directory, launch.directory)

    def _covers_project(self, launch: Launch) -> bool:
        rule = self.rule
        if rule.project is None:
            return True
        if rule.target not in (None, "local"):
            # Another machine's projects cannot be seen, so the request must name the same place.
            return rule.decision != "allow" or launch.remote_cwd == str(PurePath(rule.project))
        if launch.directory is None:
            return rule.decision != "allow"

        top = os.path.realpath(rule.project)
        if not self._holds(top, launch.directory):
            return False
        # A checkout that lies beneath it is another project.
        return rule.decision != "allow" or find_project(launch.directory).root == top

    def _covers_program(self, launch: Launch) -> bool:
        program = self.rule.program
        if program is None:
            return True
        name = os.path.basename(program)
        if self.rule.decision != "allow":
            # Any program may be a wrapper, as in `uv run git push`. Its name alone says little.
            wrapped = map(os.path.basename, launch.arguments if self.rule.args else ())
            names = itertools.chain(wrapped, launch.names, launch.mentions)
            return self._spelled(name) in map(self._spelled, names) or self._is_file_of(launch)
        if launch.doubt is not None:
            return False
        if launch.directory is None:
            # Another machine's files cannot be seen, so the owner must have meant that machine.
            return self.rule.target is not None and launch.word == program
        if launch.path is None or not self._is_file_of(launch):
            return False
        # One file can be many programs, chosen by the name that it is called by. And a link of
        # the caller's own could be made to lead elsewhere while the run is queued.
        folder, called = os.path.split(launch.path)
        return called == name and (launch.path in self.places or folder in self.folders)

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
    plain_commands: bool = False
    bounds: Bounds = dataclasses.field(default_factory=Bounds)

    @property
    def allows_everything(self) -> bool:
        return self.default == "allow" and self.allow_shell and not self.rules

    @property
    def allows_by_program(self) -> bool:
        return any(rule.program and rule.decision == "allow" for rule in self.rules)

    @property
    def judges_arguments(self) -> bool:
        return any(rule.args or rule.exact for rule in self.rules)

    @property
    def may_ask(self) -> bool:
        decisions = (self.default, self.stop, *(rule.decision for rule in self.rules))
        return "ask" in decisions or self.bounds.limits_sandboxes or self.bounds.roots is not None

    def for_account(self, account: str | None) -> Policy:
        """Without the rules that are for others. None is the owner."""
        rules = tuple(rule for rule in self.rules if not rule.accounts or account in rule.accounts)
        return self if len(rules) == len(self.rules) else dataclasses.replace(self, rules=rules)

    def apart_from(self, launch: Launch, target: str) -> Policy:
        """What is left to ask about once the owner has approved `launch`."""

        def is_answered(rule: Rule) -> bool:
            applies = rule.target in (None, target) and rule.resolved().verdict_on(launch)
            return rule.decision == "ask" and bool(applies)

        rules = tuple(itertools.filterfalse(is_answered, self.rules))
        return dataclasses.replace(self, default="allow", rules=rules)

    def describe(self) -> str:
        rules = len({rule.number for rule in self.rules})
        return f"the policy's default is {self.default}, with {rules} rule{'s' * (rules != 1)}"

    def warnings(self) -> list[str]:
        """About paths and programs that do not exist. They may be made later, or be misspelled."""
        missing = (
            f"warning: {rule.name} names {path}, which does not exist"
            for rule in self.rules
            for path in (rule.program, rule.directory, rule.project)
            if rule.target in (None, "local")
            and path is not None
            and os.path.isabs(path)
            and not os.path.exists(path)
        )
        off_path = (
            f"warning: rule {rule.number} cannot allow {rule.program}, which is not on the server's"
            " PATH; give its absolute path"
            for rule in self.rules
            if rule.target in (None, "local")
            and rule.decision == "allow"
            and rule.program is not None
            and not os.path.isabs(rule.program)
            and rule.resolved().file is None
        )
        found = list(dict.fromkeys([*missing, *off_path]))
        if self.bounds.require_sandbox and self.bounds.roots is None:
            found.append("warning: with no roots, a call may make any directory writable")
        absent = (root for root in self.bounds.roots or () if not os.path.isdir(root))
        return found + [f"warning: the root {root} does not exist" for root in absent]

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
        if verdicts := [verdict for rule in rules if (verdict := rule.verdict_on(launch))]:
            return strictest(verdicts)
        reason = f"the default is {self.default}"
        doubt = "it is a shell command" if launch.word is None else launch.doubt
        if doubt and self.default != "allow" and self.allows_by_program:
            reason += f", and no rule for a program can allow it because {doubt}"
        elif self.default != "allow":
            misses = filter(None, (rule.near_miss(launch) for rule in rules))
            reason = ", and ".join([reason, *itertools.islice(misses, 1)])
        return Verdict(self.default, reason)


def read_policy(settings: Section, project: str | None = None) -> Policy:
    """With a `project`, as for `runward mcp --sandbox`."""
    section = settings.section("policy")
    values = section.read(SETTINGS | BOUND_SETTINGS, tables=["rules", "ceilings", "projects"])
    bounds = read_bounds(section, values, project)
    targets = ["local", *settings.section("targets").values]
    tables = enumerate(section.sections("rules"), 1)
    rules = (rule for number, each in tables for rule in _read_rules(number, each, targets))
    return Policy(**values, rules=tuple(rules), bounds=bounds)


def _read_rules(number: int, section: Section, targets: Sequence[str]) -> list[Rule]:
    """One for each pair of the programs and directories that the table lists."""
    lists = {
        key: RULE[key]._replace(kind="words")
        for key in ("program", "directory")
        if isinstance(section.values.get(key), list)
    }
    args = _read_args(section)
    values = section.read(RULE | lists, required=["decision"], tables=["args"])
    if len(values) == 1:
        hint = "Give program, directory, project, target or account, or set the default instead."
        raise section.mistake(None, "this rule has no condition", hint)
    decision, target = values["decision"], values.get("target")
    if target not in (None, *targets):
        problem = f"there is no target {target!r}"
        raise section.mistake("target", problem, f"Known ones: {', '.join(targets)}.")
    is_remote = target not in (None, "local")
    if is_remote and "directory" in values:
        problem = f"a directory on {target} cannot be resolved from here"
        raise section.mistake("directory", problem, "Decide by target and program alone.")

    def paths(key: str) -> Sequence[str | None]:
        if key not in values:
            return [None]
        if values[key] == []:
            raise section.mistake(key, f"{key} is an empty list", RULE[key].help)
        written = values[key] if key in lists else [values[key]]
        return [_checked_path(section, key, each, is_remote) for each in written]

    project = values.get("project")
    if project is not None and not is_remote:
        project = _checked_path(section, "project", project, is_remote)
    common = Rule(
        number,
        decision,
        target=target,
        args=args,
        project=project,
        exact=_read_exact(section, values),
        env_names=frozenset(values.get("env_names", ())),
        accounts=_read_accounts(section, values),
    )
    pairs = itertools.product(paths("program"), paths("directory"))
    return [
        dataclasses.replace(common, program=program, directory=directory)
        for program, directory in pairs
    ]


def _read_exact(section: Section, values: Mapping[str, Any]) -> bool:
    if "exact" in values and "program" not in values:
        raise section.mistake("exact", "exact needs program", "Name the program, or leave it out.")

    is_exact: bool = values.get("exact", False)
    if is_exact and values["decision"] != "allow":
        hint = "Leave it out. One more argument would get a command past this rule."
        raise section.mistake("exact", "only a rule that allows can be exact", hint)
    if "env_names" in values and not is_exact:
        hint = "Add exact = true, or leave it out. Any other rule takes any variables."
        raise section.mistake("env_names", "env_names needs exact", hint)
    return is_exact


def _read_accounts(section: Section, values: Mapping[str, Any]) -> tuple[str | None, ...]:
    if values.get("owner") is False:
        raise section.mistake("owner", "owner cannot be false", "Leave it out, or give account.")
    if values.get("account") == "":
        raise section.mistake("account", "account is empty", RULE["owner"].help)

    named = (values["account"],) if "account" in values else ()
    return (*named, None) if "owner" in values else named


def _read_args(section: Section) -> tuple[str, ...]:
    if "args" not in section.values:
        return ()

    args, hint = section.values["args"], RULE_ARGS.help
    if not isinstance(args, list) or not args or not all(isinstance(each, str) for each in args):
        raise section.mistake("args", f"args must be a list of words, not {args!r:.80}", hint)
    if "program" not in section.values:
        raise section.mistake("args", "args needs program", "Name the program that takes them.")

    # As with a path, a rule that denies would fall open if it could match nothing.
    if section.values.get("decision") != "allow":
        for word in args:
            if not word or re.search(r"[\s*\0]|,\Z", word):
                problem = f"args cannot hold {word!r:.80} in a rule that asks or denies"
                raise section.mistake("args", problem, f"{hint} Wildcards are not understood.")
    return tuple(args)


def _checked_path(section: Section, key: str, written: str, is_remote: bool) -> str:
    """Refuses what would match nothing, since a rule that denies would then fall open."""
    path = written if is_remote else os.path.expanduser(written)
    if key == "program" and "/" not in path:
        is_right = bool(path) and not re.search(r"[\s*?$,;|\\\0]", path)
    elif os.path.exists(path) and not is_remote:
        is_right = os.path.isabs(path) and os.path.isdir(path) == (key != "program")
    else:
        has_arguments = key == "program" and re.search(r"\s[^/]*\Z|\s[-/]|/\Z", path)
        is_right = os.path.isabs(path) and not (has_arguments or re.search(r"[*?$\0]|\s\Z", path))
    if not is_right:
        hint = f"{RULE[key].help} Wildcards, variables and arguments are not understood."
        hint += " Arguments go in args." if key == "program" else ""
        raise section.mistake(key, f"{key} cannot be {written!r}", hint)
    return str(PurePath(path))
