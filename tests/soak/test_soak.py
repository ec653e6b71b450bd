import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(240)


def campaign(*options):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    argv = [sys.executable, "-m", "soak.campaign", *options]
    return subprocess.run(argv, env=environment, stdout=subprocess.PIPE, text=True)


def test_a_short_campaign_loses_nothing():
    done = campaign()
    assert done.returncode == 0, done.stdout
    assert "found nothing wrong" in done.stdout


def test_the_checker_catches_each_harm_that_is_done_on_purpose():
    done = campaign("--runs=1000", "--faults=0", "--plant")
    assert done.returncode == 1
    assert set(re.findall("^FOUND (.*):", done.stdout, re.MULTILINE)) == {
        "survivor",
        "stranger signalled",
        "wrong status",
        "changed status",
        "run twice",
        "lost result",
        "stuck",
        "leaked descriptor",
    }, done.stdout
