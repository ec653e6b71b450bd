"""The hosts that runward can set up, and what `runward doctor` says of them."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence

from runward._base.errors import Error
from runward._client.project import find_project
from runward._targets.settings import resolve_home
from runward.cli.hosts import scripts
from runward.cli.hosts.claude import Claude
from runward.cli.hosts.codex import Codex
from runward.cli.hosts.gemini import Gemini
from runward.cli.hosts.host import Host, Wiring
from runward.cli.hosts.opencode import Opencode
from runward.cli.render.conditions import Finding

HOSTS: dict[str, Host] = {host.name: host for host in (Claude(), Codex(), Gemini(), Opencode())}
_RUNNERS = ("bunx", "node", "npx")


def host_of(argv: Sequence[str]) -> Host | None:
    """The host that a command starts, as in `claude` or `npx -y @google/gemini-cli`."""
    program, *operands = (os.path.basename(word) for word in argv if not word.startswith("-"))
    if program in _RUNNERS and operands:
        program = operands[0]
    return next((host for name, host in HOSTS.items() if program.startswith(name)), None)


def judge_hosts() -> Iterator[Finding]:
    """It reads settings, and starts no host."""
    for name, host in HOSTS.items():
        if shutil.which(name) or os.path.isdir(host.home()):
            try:
                project = find_project()
                found = _judge(host, host.wiring(project))
                caveats = host.caveats(project) if found.level == "ok" else []
                yield found._replace(
                    detail=". ".join(filter(None, [found.detail, " ".join(caveats)]))
                )
            except (Error, OSError) as error:
                yield Finding(name, "warning", str(error))


def _judge(host: Host, wiring: Wiring) -> Finding:
    name, server = host.name, wiring.server
    faults = []
    shell = scripts.shell_of(wiring.shell)
    if shell is None and os.path.basename(wiring.shell) == "runward-shell":
        shell = wiring.shell

    if shell is None and wiring.shell.startswith(os.path.dirname(host.folder(None)) + os.sep):
        faults.append(f"its shell is set to {wiring.shell}, which is gone")
    elif shell is None:
        faults.append("its shell does not go through runward")
    elif not shutil.which(shell):
        faults.append(f"its shell does not go through runward, since {shell} is gone")

    if not server.argv:
        faults.append("it does not have runward's tools")
    elif not shutil.which(server.argv[0]):
        faults.append(f"it does not have runward's tools, since {server.argv[0]} is gone")
    elif wiring.loophole:
        faults.append(f"runward's tools could run what its shell may not, as {wiring.loophole}")
    elif server.home and resolve_home(server.home) != resolve_home(None):
        faults.append(f"its work goes to another state directory, {server.home}")

    if faults:
        advice = f"Run `runward setup {name}`, with --project if this project overrides it."
        return Finding(name, "warning", f"{'; '.join(faults)}. {advice}")
    confined = "sandboxed" if "--sandbox" in server.argv else "not sandboxed"
    return Finding(name, "ok", f"its shell and its tools ({confined}) go through runward")
