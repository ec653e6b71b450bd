"""A stack's variables, for a program that runs beside it."""

from __future__ import annotations

from typing import NamedTuple

from runward._base.ops import Op, blocking
from runward._client.project import Project
from runward._client.routing import Client
from runward._client.stacks import up
from runward._client.stacks.manifest import EXPORTED_PORTS, Manifest
from runward._client.stacks.variables import Variables
from runward._model.fields import PROGRAM


class Environment(NamedTuple):
    #: What the stack lays over the inherited variables.
    variables: dict[str, str]
    warnings: list[str]
    #: These two are a service's own.
    cwd: str | None = None
    clear_env: bool = False


def environment_of(client: Client, project: Project, service: object = None) -> Op[Environment]:
    """The stack need not be up: an automatic port is set aside for the run that will have it."""
    client = client.within(project.workspace)
    members = Manifest(client).read_up().values()
    in_use = {each.file: each for each in members if each.file and not each.is_named_by_agent}
    if in_use and not project.is_named_file and project.stack_file not in in_use:
        project = in_use.popitem()[1].project()

    file = yield from up.load(client, project)
    source = Variables(file, (yield from up.reserve_ports(client, file)))
    if service is None:
        left_out: list[str] = []
        variables = yield from blocking(lambda: source.common(left_out))
        said = [
            f"{name} is left out, since it uses a variable that is not set." for name in left_out
        ]
        return Environment(_marked(variables, source), [*file.warnings, *said])

    name = file.named([PROGRAM["name"].check(service)])[0]
    request = yield from blocking(lambda: source.request(name))
    request.require_whole()
    cwd, clear_env = request.spec["cwd"], request.spec.get("clear_env", False)
    return Environment(_marked(request.variables, source), file.warnings, cwd, clear_env)


def _marked(variables: dict[str, str], source: Variables) -> dict[str, str]:
    ours = [name for name, port in source.of_ports.items() if variables.get(name) == port]
    ours += ["PORT"] if "PORT" in variables else []
    return variables | {EXPORTED_PORTS: " ".join(ours)} if ours else variables
