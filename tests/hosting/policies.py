"""Writing policies, and asking what they decide."""

import json

ASK, DENY = '[policy]\ndefault = "ask"\n', '[policy]\ndefault = "deny"\n'


def rule(decision, **conditions):
    lines = (f"{key} = {json.dumps(value, default=str)}\n" for key, value in conditions.items())
    return f'[[policy.rules]]\ndecision = "{decision}"\n{"".join(lines)}'


def is_denied(client, tool="run_start", **arguments):
    return client.refusal(tool, **arguments).startswith("denied: the policy denies this")


def runs(client, **arguments):
    return client.call("run_start", **arguments, wait_s=30)["success"]
