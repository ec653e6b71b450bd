"""From a stack file to checked services."""

from __future__ import annotations

import graphlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from runward import _native
from runward._base.errors import InvalidArgumentError, LimitExceededError, NotFoundError
from runward._client.project import STACK_FILES, Project
from runward._client.stacks import procfile
from runward._client.stacks.manifest import EXPORTED_PORTS
from runward._client.stacks.source import Place, Source, Toml
from runward._model import requests
from runward._model.fields import (
    PLACEMENT,
    PROGRAM,
    SERVICE,
    STACK_SERVICE,
    check_all,
    unknown_argument,
)
from runward._targets.local.environment import read_env_file
from runward._targets.local.sandbox import FIELDS, lay_out, resolve_paths

if TYPE_CHECKING:
    from runward._model import wire

MAX_SERVICES = 100

_TOP_KEYS = ("env_file", "defaults", "services")
_FIELDS = PROGRAM | SERVICE | STACK_SERVICE
_PROGRAM_KEYS = frozenset({"argv", "command"})
#: A datastore may need longer than a single run's usual time to save its data.
_DEFAULTS = {"merge_output": True, "kill_after_s": 10}


class Setting(NamedTuple):
    """One entry of an `env` table, still to be expanded."""

    variable: str
    text: str
    place: Place


class Definition(NamedTuple):
    """One service or replica, as its file has it."""

    #: Run fields, except `env` and `env_file`.
    fields: dict[str, Any]
    #: The name of its table, which its replicas share.
    group: str
    depends_on: list[str]
    once: bool
    autostart: bool
    #: Some may not exist. A later one wins.
    env_files: list[str]
    #: It has `env_file = []`, which shields it from the variables of the rest of the stack.
    is_shielded: bool
    #: Those of `[defaults]`, and then its own.
    settings: list[Setting]
    #: The variables by which the others learn its port.
    port_variables: list[str]
    replica: int | None = None


def port_variable(name: str) -> str:
    return re.sub(r"\W", "_", name.upper()) + "_PORT"


class StackFile:
    """Making one checks all that does not depend on the ports."""

    def __init__(
        self,
        project: Project,
        home: str,
        defaults: Mapping[str, Any],
        within_bounds: Callable[[wire.Spec], wire.Spec],
        earlier_port: int | None = None,
    ) -> None:
        """`earlier_port` is the `PORT` that a Procfile which is up got from the environment."""
        if project.stack_file is None:
            message = f"there is no {' or '.join(STACK_FILES)} in {project.root}"
            raise NotFoundError(message, "Write one there, or name the directory that has it.")

        self.path, self.directory = project.stack_file, os.path.dirname(project.stack_file)
        self._home, self._server_defaults, self._within_bounds = home, defaults, within_bounds
        self.is_procfile = not self.path.endswith(".toml")
        #: What was passed over, in whole sentences.
        self.warnings: list[str] = []
        #: The `PORT` of a Procfile, if it came from the environment.
        self.inherited_port: int | None = None
        #: The automatic port that each entry of a Procfile gets, if that is free.
        self.preferred_ports: dict[str, int] = {}

        sandbox = self.sandbox_of({"cwd": self.directory})
        if self.is_procfile:
            values = self._read_procfile(sandbox, earlier_port)
        else:
            values = self._read_toml(sandbox)
        self._defaults = self._checked_table(("defaults",), values.get("defaults", {}))
        self._default_files = self._env_files_at(("defaults",), self._defaults, self.directory)

        tables = self._tables(values.get("services", {}))
        #: The services of each table: itself, or its replicas.
        self.groups: dict[str, list[str]] = {}
        services: dict[str, Definition] = {}
        for name, table in tables.items():
            self._add(services, name, table)
        services = {
            name: self._with_dependencies(each, services) for name, each in services.items()
        }
        self._check_ports(services)
        #: Each comes after those that it depends on.
        self.services = {name: services[name] for name in self._order(services)}

    @property
    def common(self) -> Definition:
        """What a service would be if its table were empty."""
        files = [*self._top_files, *(self._default_files or ())]
        return Definition(
            {"cwd": self.directory},
            group="",
            depends_on=[],
            once=False,
            autostart=False,
            env_files=[] if self._defaults.get("env_file") == [] else files,
            is_shielded=False,
            settings=_settings(("defaults",), self._defaults),
            port_variables=[],
        )

    def sandbox_of(self, fields: Mapping[str, Any]) -> _native.Sandbox | None:
        """No file is read for a service that it could not read itself."""
        names, usual = FIELDS | {"no_network", "clear_env"}, self._server_defaults
        usual = {name: usual[name] for name in names if name in usual}
        own = check_all(_FIELDS, {name: fields[name] for name in names if name in fields})
        spec: Any = {**usual, **own, "cwd": fields["cwd"]}
        if self._within_bounds({"cwd": fields["cwd"]}).get("sandbox"):
            spec["sandbox"] = True
        return lay_out(resolve_paths(self._within_bounds(spec), fields["cwd"]), self._home)

    def _read_toml(self, sandbox: _native.Sandbox | None) -> dict[str, Any]:
        toml = Toml(self.path, sandbox)
        self.source: Source = toml
        values = toml.values()
        for key in values:
            if key not in _TOP_KEYS:
                with self.source.at(key):
                    raise unknown_argument(key, _TOP_KEYS)

        files = self._env_files_at((), values, self.directory)
        self._top_files = self._usual_env_files() if files is None else files
        return values

    def _read_procfile(
        self, sandbox: _native.Sandbox | None, earlier_port: int | None
    ) -> dict[str, Any]:
        self.source = source = procfile.Procfile(self.path, sandbox)
        self.warnings += source.warnings
        self._top_files = self._usual_env_files()

        port = None
        for path in filter(os.path.exists, self._top_files):
            odd_lines: list[int] = []
            variables = read_env_file(path, None, sandbox, {}, odd_lines=odd_lines, is_strict=False)
            self.warnings += procfile.about_odd_lines(path, odd_lines, "sets no variable")
            port = procfile.checked_port(variables.get("PORT"), path)
        if port is None:
            is_ours = "PORT" in os.environ.get(EXPORTED_PORTS, "").split()
            given = None if is_ours else os.environ.get("PORT")
            inherited = procfile.checked_port(given, "the environment")
            port = self.inherited_port = inherited or earlier_port
        self.preferred_ports = source.ports(port)
        return {"services": source.tables(port)}

    def _usual_env_files(self) -> list[str]:
        # A virtual environment often has this name too.
        usual = os.path.join(self.directory, ".env")
        return [usual] if os.path.isfile(usual) or not os.path.exists(usual) else []

    def _env_files_at(self, place: Place, table: Mapping[str, Any], base: str) -> list[str] | None:
        """A list may name a file that only some checkouts have, such as `.env.local`."""
        if (given := table.get("env_file")) is None:
            return None

        with self.source.at(*place, "env_file"):
            paths = []
            for each in given if isinstance(given, list) else [given]:
                path = os.path.join(base, os.path.expanduser(PROGRAM["env_file"].check(each)))
                warning = f"{path} does not exist, and was passed over."
                paths.append(path)
                if os.path.exists(path):
                    continue
                if not isinstance(given, list):
                    hint = "Make it, or put it in a list if it is optional."
                    raise InvalidArgumentError(f"env_file {path} does not exist", hint)
                if warning not in self.warnings:
                    self.warnings.append(warning)
        return paths

    def _tables(self, tables: object) -> dict[str, object]:
        example = "web: COMMAND" if self.is_procfile else '[services.web], then command = "..."'
        if not isinstance(tables, dict) or not tables:
            problem = "it has no services" if not tables else "services must be a table"
            raise InvalidArgumentError(f"{self.path}: {problem}", f"Write {example}.")
        self._require_room(len(tables))
        return tables

    def _require_room(self, count: int) -> None:
        if count > MAX_SERVICES:
            message = f"{self.path}: a stack has at most {MAX_SERVICES} services and replicas"
            raise LimitExceededError(message, "Split it.")

    def _checked_table(self, place: Place, table: object) -> dict[str, Any]:
        if not isinstance(table, dict):
            with self.source.at(*place):
                hint = f"Write [{'.'.join(place)}], and its keys beneath that."
                raise InvalidArgumentError("it must be a table", hint)

        fields = dict(table)
        if isinstance(env := fields.get("env"), dict):
            fields["env"] = {variable: _spelled(value) for variable, value in env.items()}
        for key, value in fields.items():
            with self.source.at(*place, key):
                if key in STACK_SERVICE and place == ("defaults",):
                    hint = "Give it in the table of each service that needs it."
                    raise InvalidArgumentError(f"{key} cannot have a default", hint)
                _check_key(key, value, fields)
        return fields

    def _add(self, services: dict[str, Definition], name: str, table: object) -> None:
        place = ("services", name)
        with self.source.at(*place):
            PROGRAM["name"].check(name)
        own = self._checked_table(place, table)
        service = self._define(name, own)

        made = {name: service}
        if "replicas" in own:
            count = _FIELDS["replicas"].check(own["replicas"])
            made = {f"{name}.{n}": _replica(service, n) for n in range(1, count + 1)}
        with self.source.at(*place):
            for each in made.values():
                requests.check_run(each.fields)
            if taken := {name, *made} & {*services, *self.groups}:
                problem = f"{min(taken)} is also the name of a replica or of another service"
                raise InvalidArgumentError(problem, "Rename one.")
        services |= made
        self.groups[name] = list(made)
        self._require_room(len(services))

    def _define(self, name: str, own: dict[str, Any]) -> Definition:
        place, once = ("services", name), own.get("once", False)
        # What keeps a service up would keep a step from ending.
        overruled = {"restart", "stdin", "watch"} if once else set()
        overruled |= _PROGRAM_KEYS if own.keys() & _PROGRAM_KEYS else set()
        given = {key: it for key, it in self._defaults.items() if key not in overruled} | own

        with self.source.at(*(place if "cwd" in own else ("defaults",)), "cwd"):
            cwd = requests.resolve_directory(given.get("cwd"), self.directory)
        files = self._env_files_at(place, own, cwd)
        files = self._default_files if files is None else files
        is_shielded = given.get("env_file") == []

        usual: dict[str, Any] = {**_DEFAULTS, "restart": "never" if once else "on_failure"}
        if not once and "input" not in given:
            # Asset watchers take the end of their input as the order to exit.
            usual["stdin"] = "pipe"
        apart = {"env", "env_file", *STACK_SERVICE}
        fields = usual | {key: it for key, it in given.items() if key not in apart}
        fields |= {"name": name, "cwd": cwd}
        if "port" in fields:
            fields["port"] = _FIELDS["port"].check(fields["port"])

        variables = [port_variable(name)] if "port" in fields else []
        if isinstance(self.source, procfile.Procfile):
            variables = [each for each in variables if self.source.has_use_for(name, each)]
        return Definition(
            fields,
            group=name,
            depends_on=_FIELDS["depends_on"].check(own.get("depends_on", [])),
            once=once,
            autostart=own.get("autostart", True),
            env_files=[] if is_shielded else [*self._top_files, *(files or ())],
            is_shielded=is_shielded,
            settings=_settings(("defaults",), self._defaults) + _settings(place, own),
            port_variables=variables,
        )

    def _with_dependencies(self, service: Definition, services: Iterable[str]) -> Definition:
        with self.source.at("services", service.group, "depends_on"):
            return service._replace(depends_on=self._expand(service.depends_on, services))

    def _expand(self, names: Iterable[str], services: Iterable[str]) -> list[str]:
        """The name of a table with replicas stands for all of them."""
        known = {name: [name] for name in services} | self.groups
        for name in names:
            if name not in known:
                hint = unknown_argument(name, known).hint
                raise InvalidArgumentError(f"there is no service {name!r}", hint)
        return list(dict.fromkeys(each for name in names for each in known[name]))

    def _check_ports(self, services: Mapping[str, Definition]) -> None:
        owners: dict[object, str] = {}
        for name, service in services.items():
            port = service.fields.get("port")
            for claim in [*service.port_variables, *([port] if isinstance(port, int) else [])]:
                if (other := owners.setdefault(claim, name)) != name:
                    hint = 'Give each its own, or use "auto".' if claim == port else "Rename one."
                    what = f"port {claim}" if claim == port else f"the variable {claim}"
                    with self.source.at("services", service.group, "port"):
                        raise InvalidArgumentError(f"{other!r} also has {what}", hint)

    def _order(self, services: Mapping[str, Definition]) -> list[str]:
        graph = {name: service.depends_on for name, service in services.items()}
        try:
            return list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            with self.source.at("services", services[circle[0]].group, "depends_on"):
                message = f"depends_on goes in a circle: {' -> '.join(circle)}"
                raise InvalidArgumentError(message, "Remove one of these.") from None

    def named(self, names: Iterable[str]) -> list[str]:
        return self._expand(names, self.services)

    def select(self, names: Iterable[str]) -> list[str]:
        """These with all that they depend on, in the order of starting."""
        wanted = set(names)
        for name in reversed(self.services):
            if name in wanted:
                wanted.update(self.services[name].depends_on)
        return [name for name in self.services if name in wanted]


def _replica(service: Definition, number: int) -> Definition:
    name = f"{service.group}.{number}"
    fields = {**service.fields, "name": name}
    if isinstance(fields.get("port"), int):
        fields["port"] += number - 1
    variables = [port_variable(name)] if "port" in fields else []
    variables += service.port_variables if number == 1 else []
    return service._replace(fields=fields, port_variables=variables, replica=number)


def _settings(place: Place, table: Mapping[str, Any]) -> list[Setting]:
    entries = table.get("env", {}).items()
    return [Setting(variable, text, (*place, "env", variable)) for variable, text in entries]


def _spelled(value: object) -> object:
    """A whole number or a boolean is taken as TOML spells it."""
    return str(value).lower() if isinstance(value, int) else value


def _check_key(key: str, value: Any, fields: Mapping[str, object]) -> None:
    if key == "name" or key in PLACEMENT:
        hint = "A service has its table's name, and runs here, in its project's workspace."
        raise InvalidArgumentError(f"{key} cannot be set in a stack", hint)
    if key == "command" and isinstance(value, list):
        raise InvalidArgumentError("command is one line for the shell", "Give a list as argv.")
    if key == "depends_on" and isinstance(value, str):
        raise _FIELDS[key].refuse(value, "a list", "Put it in square brackets.")
    if not (key == "env_file" and isinstance(value, list)):
        check_all(_FIELDS, {key: value})

    if key == "ready_output":
        _native.check_pattern(value)
    if key in ("watch", "watch_ignore"):
        _native.check_globs(key, value)
    if key == "restart" and value == "always" and fields.get("once") is True:
        hint = 'Use "on_failure" to try it until it succeeds.'
        raise InvalidArgumentError('a service with once never ends if restart is "always"', hint)
