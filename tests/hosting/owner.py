"""What the owner does at a terminal."""

import json
import re

from click.testing import CliRunner

from runward.cli import runward


def command(*arguments, typed=None):
    return CliRunner().invoke(runward, arguments, input=typed, catch_exceptions=False)


def approval_id(refusal):
    assert refusal.startswith("approval_required: ")
    return re.search(r"\ba-[0-9a-f]{12}\b", refusal)[0]


def approve(refusal, answer="--yes"):
    done = command("approve", approval_id(refusal), answer)
    assert done.exit_code == 0, done.output


def waiting():
    return json.loads(command("approve", "--json").stdout)


def audit(*arguments):
    return json.loads(command("audit", "--json", "-n", "0", *arguments).stdout)
