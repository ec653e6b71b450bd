"""A host's rules for its shell, as rules of runward's policy.

Codex and opencode have modes that approve every tool and still refuse some commands. Without these
rules, an agent could start such a command through `run_start`.
"""

from __future__ import annotations

import os

from runward._base.errors import InvalidArgumentError
from runward._client.project import find_project
from runward._guard.policy import Rule
from runward.cli.hosts.host import RULES_OF
from runward.cli.hosts.known import HOSTS


def rules_of_host() -> tuple[Rule, ...]:
    """Those of the host that started this server, if its set-up has named it."""
    name = os.environ.get(RULES_OF)
    if not name:
        return ()
    if name not in HOSTS:
        raise InvalidArgumentError(f"${RULES_OF} names no host", "Run `runward setup` again.")

    return tuple(
        Rule(0, decision, words[0] if words else None, args=words[1:], host=name)
        for decision, words in HOSTS[name].shell_rules(find_project())
    )
