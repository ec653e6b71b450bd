"""`runward.subprocess` against the standard module, on the same call."""

import subprocess

import peers
import runward.subprocess
from harness import each_timed, interleave

BLOCK = 100


def test_run(figure, rounds):
    def contender(module):
        return each_timed(lambda: module.run(peers.ARGV, capture_output=True, check=True), BLOCK)

    contenders = {
        "runward.subprocess.run": contender(runward.subprocess),
        "subprocess.run": contender(subprocess),
    }
    samples = interleave(contenders, rounds(50))
    runward.subprocess.close()
    figure.ratio("runward.subprocess.run, against the standard", samples, *contenders, at_most=1.3)
