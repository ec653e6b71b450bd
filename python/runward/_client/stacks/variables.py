"""The variables of a stack's services, and with those the requests that start them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from runward import _native
from runward._base.errors import InvalidArgumentError
from runward._client.stacks.definition import Definition, StackFile
from runward._client.stacks.manifest import EXPORTED_PORTS
from runward._model import requests
from runward._targets.local.environment import read_env_file

if TYPE_CHECKING:
    from runward._model import wire

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:(\w+)(?::-([^{}]*))?\})?", re.ASCII)


class Request(NamedTuple):
    """What starts one service."""

    #: Variables from files are in its `env`, so that a changed file makes a changed request.
    spec: wire.Spec
    variables: dict[str, str]
    #: The variables as they would be for a caller who had none to inherit.
    as_written: dict[str, str]
    #: A sandbox has kept some of the caller's variables from it.
    is_confined: bool
    #: Why this caller cannot start it. Then `variables` lacks what could not be expanded.
    problem: InvalidArgumentError | None

    def require_whole(self) -> None:
        if self.problem is not None:
            raise self.problem


class Variables:
    def __init__(self, file: StackFile, ports: Mapping[str, int]) -> None:
        self._file, self._ports = file, ports
        exported = os.environ.get(EXPORTED_PORTS, "").split()
        self._inheritable = {name: it for name, it in os.environ.items() if name not in exported}
        #: Each `NAME_PORT`.
        self.of_ports = {
            variable: str(port)
            for name, port in ports.items()
            for variable in file.services[name].port_variables
        }

    def request(self, name: str) -> Request:
        service = self._file.services[name]
        sandbox = self._sandbox_of(service)
        # A service that does without a required sandbox starts only if the owner approves.
        filtering = None if service.fields.get("sandbox") is False else sandbox
        inherited, problem = self._inherited_by(filtering), None
        try:
            variables = self._gather(service, sandbox, inherited)
        except InvalidArgumentError as error:
            # Someone who has the variable may have started the service already.
            variables, problem = self._gather(service, sandbox, inherited, left_out=[]), error
        as_written = self._gather(service, sandbox, {}, left_out=[])

        with self._file.source.at("services", service.group):
            spec, _ = requests.check_run({**service.fields, "env": variables})
        if self._file.is_procfile and "port" in spec:
            spec["awaits_port"] = False
        if spec.get("watch"):
            spec["stack_env_files"] = service.env_files
        return Request(spec, variables, as_written, filtering is not None, problem)

    def common(self, left_out: list[str]) -> dict[str, str]:
        """The stack's own. `left_out` gets the defaults that only a service can expand."""
        service = self._file.common
        sandbox = self._sandbox_of(service)
        return self._gather(service, sandbox, self._inherited_by(sandbox), left_out)

    def _inherited_by(self, sandbox: _native.Sandbox | None) -> Mapping[str, str]:
        if sandbox is None:
            return self._inheritable
        return {name: it for name, it in self._inheritable.items() if sandbox.passes(name)}

    def _sandbox_of(self, service: Definition) -> _native.Sandbox | None:
        with self._file.source.at("services", *filter(None, [service.group])):
            return self._file.sandbox_of(service.fields)

    def _own(self, service: Definition) -> dict[str, str]:
        name = service.fields.get("name", "")
        own = {"PORT": str(self._ports[name])} if name in self._ports else {}
        if service.replica is not None:
            own["RUNWARD_REPLICA"] = str(service.replica)
        return own

    def _gather(
        self,
        service: Definition,
        sandbox: _native.Sandbox | None,
        inherited: Mapping[str, str],
        left_out: list[str] | None = None,
    ) -> dict[str, str]:
        """Unless there is a `left_out` to note it in, what cannot be expanded is an error."""
        is_procfile, own = self._file.is_procfile, self._own(service)

        # Nobody has asked for a Procfile's ports, so a `REDIS_PORT` of the user's own stands.
        preset = {} if is_procfile else self.of_ports | own
        env = _names_in_procfile(service) if is_procfile else {}
        for path in filter(os.path.exists, service.env_files):
            known = {**self.of_ports, **inherited, **env}
            env |= read_env_file(
                path,
                preset,
                sandbox,
                known,
                odd_lines=[] if is_procfile else None,
                is_strict=left_out is None and not service.fields.get("clear_env"),
            )
        users = {*env, *inherited} if is_procfile else ()
        env |= {name: port for name, port in self.of_ports.items() if name not in users} | own

        last = {setting.variable: setting for setting in service.settings}
        for setting in service.settings:
            try:
                value = _expand(setting.text, {**inherited, **env})
            except InvalidArgumentError:
                if left_out is not None:
                    left_out.append(setting.variable)
                elif last[setting.variable] is setting:
                    with self._file.source.at(*setting.place):
                        raise
            else:
                env[setting.variable] = value
        return env


def _names_in_procfile(service: Definition) -> dict[str, str]:
    """How foreman and honcho tell a program which entry it is."""
    names = ("PS", "HONCHO_PROCESS_NAME")
    return dict.fromkeys(names, f"{service.group}.1") if service.group else {}


def _expand(text: str, env: Mapping[str, str]) -> str:
    def replace(found: re.Match[str]) -> str:
        if found[0] == "$${":
            return "${"
        name, default = found.groups()
        if name is None:
            hint = "Write ${NAME} or ${NAME:-default}, or $${ for those two characters."
            raise InvalidArgumentError("a ${ in env names no variable", hint)

        value = env.get(name)
        if default is not None:
            return value or str(default)
        if value is None:
            hint = f"Set it, or write ${{{name}:-default}}. NAME_PORT needs a service with a port."
            if name in os.environ and not name.endswith("_PORT"):
                message = f"env uses ${{{name}}}, which a sandbox does not inherit"
                raise InvalidArgumentError(message, "Name it in the service's pass_env.")
            raise InvalidArgumentError(f"env uses ${{{name}}}, which is not set", hint)
        return value

    return _VARIABLE.sub(replace, text)
