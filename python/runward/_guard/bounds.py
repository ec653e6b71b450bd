"""`require_sandbox`, `roots`, the grants and `[policy.ceilings]`: how far any work may reach."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from runward._base.errors import UnsupportedError
from runward._client.project import find_project
from runward._guard import grants
from runward._guard.grants import Grants, Use
from runward._model.fields import CACHES, PROGRAM, Field, table
from runward._model.requests import resolve_directory
from runward._targets.local.sandbox import is_within
from runward._targets.settings import Section

if TYPE_CHECKING:
    from runward._model import wire

SETTINGS = table(
    Field(
        "require_sandbox", "boolean", "All work is sandboxed, unless the owner approves.",
        details="""Every run, task and service gets [a sandbox](../sandbox.md). A call that says
        `sandbox: false` needs approval.""",
    ),
    Field(
        "roots", "paths", "The directories in which cwd and writable must lie.",
        details="""The absolute directories in which `cwd` and `writable` must lie. [Any
        other](policy-rules.md#bounds) needs approval.""",
    ),
    Field(
        "accept_unconfined", "words", "What the kernel need not confine.",
        details="""The parts of a sandbox that you can do without. It has no effect, because [a
        kernel](../security.md#what-each-kernel-enforces) enforces either all parts or none.""",
    ),
) | grants.SETTINGS  # fmt: skip
#: Once `[mcp.defaults]` has switched one of these on, a call needs approval to switch it off.
_SWITCHES = ("no_network", "clear_env")
#: For these, 0 means no limit.
_TIMEOUTS = ("timeout_s", "idle_timeout_s")
CEILINGS = table(
    *(PROGRAM[name]._replace(minimum=0.001) for name in _TIMEOUTS),
    *(field for name, field in PROGRAM.items() if name.startswith("max_")),
)
#: With any ceiling. A tree is ended no sooner than this after it has passed one.
_SAMPLED = ("max_memory_mb", "max_cpu_s", "max_processes")
_MAX_KILL_AFTER_S = 60


class Reach(NamedTuple):
    """The most that some runs may do."""

    is_sandboxed: bool
    #: Each `writable`, and each `cwd` or the project that it is in.
    #: None on another machine, whose links cannot be seen.
    paths: list[str] | None
    #: A limit that one of them lacks is absent.
    limits: dict[str, float]
    #: How their sandboxes are widened. Each is a `Use`, or the list that it was stored as.
    uses: Sequence[Sequence[Any]] = ()
    #: The `_SWITCHES` that are on for all of them.
    switches: Sequence[str] = ()

    @classmethod
    def of(cls, specs: Iterable[wire.Spec], defaults: wire.Spec, *, is_local: bool) -> Reach:
        is_sandboxed, paths, limits = True, set(), dict.fromkeys([*CEILINGS, "kill_after_s"], 0.0)
        uses: set[Use] = set()
        switches = set(_SWITCHES)
        for own in specs:
            spec: dict[str, Any] = {"kill_after_s": 0, **defaults, **own}
            is_sandboxed &= bool(spec.get("sandbox"))
            cwd, project = spec.get("cwd", ""), spec.get("project")
            base = project if project and is_local and is_within(cwd, project) else cwd
            paths.update([base, *spec.get("writable", ())])
            uses.update(grants.uses_of(spec, is_local=is_local))
            switches = {name for name in switches if spec.get(name)}
            for name, most in limits.items():
                is_unlimited = name not in spec or (name in _TIMEOUTS and not spec[name])
                limits[name] = math.inf if is_unlimited else max(most, spec[name])

        known = sorted(paths - {CACHES}) if is_local else None
        finite = {name: most for name, most in limits.items() if most < math.inf}
        return cls(is_sandboxed, known, finite, sorted(uses, key=repr), sorted(switches))

    def joined(self, other: Reach) -> Reach:
        is_known = self.paths is not None and other.paths is not None
        shared = self.limits.keys() & other.limits.keys()
        return Reach(
            self.is_sandboxed and other.is_sandboxed,
            sorted({*(self.paths or ()), *(other.paths or ())}) if is_known else None,
            {name: max(self.limits[name], other.limits[name]) for name in shared},
            sorted({Use(*use) for use in (*self.uses, *other.uses)}, key=repr),
            [name for name in self.switches if name in other.switches],
        )


@dataclass(frozen=True)
class Bounds:
    require_sandbox: bool = False
    #: Real paths.
    roots: tuple[str, ...] | None = None
    ceilings: Mapping[str, float] = field(default_factory=dict)
    #: That of `runward mcp --sandbox`, as a real path.
    project: str | None = None
    granted: Grants = field(default_factory=dict)
    #: More grants, by the real path of the project that has them.
    projects: Mapping[str, Grants] = field(default_factory=dict)
    #: The checked fields of `[mcp.defaults]`.
    run_defaults: Mapping[str, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.limits_sandboxes or self.roots is not None or bool(self.ceilings)

    @property
    def limits_sandboxes(self) -> bool:
        """Whether a call needs approval to widen a sandbox."""
        return self.require_sandbox or bool(self.granted or self.projects)

    def with_defaults(self, run_defaults: Mapping[str, Any]) -> Bounds:
        return replace(self, run_defaults=run_defaults)

    def project_of(self, cwd: str) -> str:
        is_in_own = self.project is not None and is_within(cwd, self.project)
        return cast(str, self.project) if is_in_own else find_project(cwd).root

    def grants_at(self, cwd: str | None) -> Grants:
        """For work that starts in this real directory, or with None on another machine."""
        if cwd is None:
            return {name: items for name, items in self.granted.items() if name != "readable"}
        of_project = self.projects.get(self.project_of(cwd), {}) if self.projects else {}
        return grants.joined(self.granted, of_project)

    @property
    def imposed(self) -> dict[str, Any]:
        return {**self.ceilings, **({"sandbox": True} if self.require_sandbox else {})}

    def filled(self, spec: wire.Spec, defaults: wire.Spec, *, is_local: bool) -> wire.Spec:
        """With what neither it nor its batch gives."""
        if self:
            lacking = {name: it for name, it in self.imposed.items() if name not in defaults}
            spec = self.with_leftovers_bounded(cast("wire.Spec", {**lacking, **spec}), defaults)
        if spec.get("sandbox") and not defaults.get("sandbox") and self.limits_sandboxes:
            spec = self._with_grants(spec, defaults, is_local=is_local)
        return self._with_hidden(spec, defaults)

    def _with_grants(self, spec: wire.Spec, defaults: wire.Spec, *, is_local: bool) -> wire.Spec:
        whole: dict[str, Any] = {**defaults, **spec}
        cwd = resolve_directory(spec.get("cwd"), defaults.get("cwd")) if is_local else None
        added: dict[str, Any] = {"project": self.project} if self.project and is_local else {}
        for name, items in self.grants_at(cwd).items():
            # A list of the call's own stands, since that is how a call narrows what was granted.
            usual = self.run_defaults.get(name)
            is_moot = name == "allow_hosts" and whole.get("no_network")
            if whole.get(name, usual) == usual and not is_moot:
                added[name] = sorted({*items, *(usual or ())})
        return cast("wire.Spec", {**spec, **added})

    def _with_hidden(self, spec: wire.Spec, defaults: wire.Spec) -> wire.Spec:
        """A call's `hidden` adds to the owner's."""
        owners = self.run_defaults.get("hidden")
        if not owners or not spec.get("sandbox", defaults.get("sandbox")):
            return spec
        own = spec.get("hidden", defaults.get("hidden", []))
        lacking = [path for path in owners if path not in own]
        return {**spec, "hidden": [*lacking, *own]} if lacking else spec

    def with_leftovers_bounded(self, spec: wire.Spec, defaults: wire.Spec) -> wire.Spec:
        """Kept leftovers become a run, for which no caller can give a deadline."""
        most = self.ceilings.get("timeout_s")
        if most is None or spec.get("leftovers", defaults.get("leftovers")) != "keep":
            return spec
        usual = spec.get("leftovers_timeout_s", defaults.get("leftovers_timeout_s", most))
        return {**spec, "leftovers_timeout_s": min(most, usual)}

    def too_wide(self, reach: Reach) -> str | None:
        """Why the owner must be asked, if they must."""
        if self.require_sandbox and not reach.is_sandboxed:
            return "it is not sandboxed"
        if reason := self._outside_roots(reach):
            return reason
        if not self.limits_sandboxes:
            return None

        for name in _SWITCHES:
            if self.run_defaults.get(name) and name not in reach.switches:
                return f"it does without {name}, which the owner has set"
        return next((use.describe() for use in self.ungranted(reach)), None)

    def _outside_roots(self, reach: Reach) -> str | None:
        if self.roots is None:
            return None
        if reach.paths is None:
            return "on another machine, no path is known to lie in the roots"

        named = grants.of_defaults(self.run_defaults).get("writable", ())
        hidden = grants.absolute_ones(self.run_defaults.get("hidden", ()))
        for path in reach.paths:
            holders = [root for root in (*self.roots, *named) if is_within(path, root)]
            if not holders:
                return f"{path} is outside the roots ({', '.join(self.roots) or 'none'})"
            # What is writable is readable too. The owner may have put a root in a hidden directory.
            for secret in (each for each in hidden if is_within(path, each)):
                if not any(is_within(root, secret) for root in holders):
                    return f"{path} is inside {secret}, which the owner has hidden"
        return None

    def ungranted(self, reach: Reach) -> list[Use]:
        # A run may write in the roots, so it may read there.
        everywhere = grants.of_defaults(self.run_defaults), {"readable": self.roots or ()}
        granted_at = cache(lambda cwd: grants.joined(self.grants_at(cwd), *everywhere))
        uses = (Use(*use) for use in reach.uses)
        return [use for use in uses if not grants.covers(granted_at(use.cwd), use)]

    def too_high(self, limits: Mapping[str, float]) -> str | None:
        for name, most in self.ceilings.items():
            if limits.get(name, math.inf) > most:
                asked = f"{limits[name]:g}" if name in limits else "none"
                return f"its {name} is {asked}, and the ceiling is {most:g}"
        return self.too_patient(limits.get("kill_after_s", 0))

    def unbound_imports(self, options: wire.BatchOptions) -> str | None:
        """A warm task is not charged for what its Python has done before the fork."""
        is_warm = options.get("warm") or options.get("preload")
        passed = [name for name in _SAMPLED if is_warm and name in self.ceilings]
        return f"the ceiling on {passed[0]} does not bind its warm starts" if passed else None

    def too_patient(self, kill_after_s: float) -> str | None:
        if not self.ceilings or kill_after_s <= _MAX_KILL_AFTER_S:
            return None
        return f"its kill_after_s is {kill_after_s:g}, and the ceiling is {_MAX_KILL_AFTER_S}"

    def require_kernel(self, capabilities: Mapping[str, bool]) -> None:
        if self.require_sandbox and not capabilities["sandbox"]:
            hint = "It needs Landlock and Linux 5.14 or later. `runward doctor` says what is amiss."
            raise UnsupportedError("a sandbox is required, and this kernel has none", hint)


def read_bounds(section: Section, values: dict[str, Any], project: str | None) -> Bounds:
    """Takes its own out of `values`. A `project` is a further root, and requires the sandbox."""
    values.pop("accept_unconfined", None)
    roots = values.pop("roots", None)
    if project is not None or roots is not None:
        written = grants.expanded_paths(section, "roots", roots or ())
        own = [] if project is None else [os.path.realpath(project)]
        writable = [*own, *map(os.path.realpath, written)]
        roots = (*own, *grants.real_paths(section, "roots", roots or (), writable))

    return Bounds(
        values.pop("require_sandbox", False) or project is not None,
        roots,
        section.section("ceilings").read(CEILINGS),
        project and os.path.realpath(project),
        grants.read_grants(section, values, roots or ()),
        grants.read_projects(section, roots or ()),
    )
