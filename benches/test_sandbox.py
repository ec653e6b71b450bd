"""What the sandbox costs: for each task of a batch, and for one run beside bubblewrap."""

import pytest

import peers
from harness import each_timed, interleave, timed

TASKS = 5000


@pytest.fixture
def project(tmp_path):
    path = tmp_path / "project"
    path.mkdir()
    return path


def test_a_task(figure, rounds, sup, project):
    def per_task(**fields):
        def action():
            batch = sup.start_batch([peers.ARGV] * TASKS, concurrency=2, cwd=project, **fields)
            assert batch.wait().succeeded == TASKS

        return lambda: timed(action)() / TASKS

    samples = interleave({"sandboxed": per_task(sandbox=True), "plain": per_task()}, rounds(9))
    title = "Cost a sandboxed task, against a plain one"
    figure.ratio(title, samples, "sandboxed", "plain", at_most=1.15)


def test_a_scratch_task(figure, rounds, sup, project):
    tasks = [peers.ARGV] * (TASKS // 5)

    def per_task(**fields):
        def action():
            batch = sup.start_batch(tasks, concurrency=2, cwd=project, **fields)
            assert batch.wait().succeeded == len(tasks)

        return lambda: timed(action)() / len(tasks)

    contenders = {
        "sandboxed, with scratch": per_task(sandbox=True, scratch=True),
        "sandboxed": per_task(sandbox=True),
        "with scratch": per_task(scratch=True),
        "plain": per_task(),
    }
    samples = interleave(contenders, rounds(5))
    title = "Cost a sandboxed task with scratch, against a plain one"
    figure.ratio(title, samples, "sandboxed, with scratch", "plain", at_most=1.5)


def test_a_run(figure, rounds, sup, home, project):
    if not peers.is_installed("bwrap"):
        pytest.skip("bubblewrap is not installed")
    # The nearest that it has to the same confinement.
    wrapped = [
        *("bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"),
        *("--tmpfs", home, "--bind", project, project, "--unshare-pid", "--cap-drop", "ALL"),
        *peers.ARGV,
    ]

    def runs(argv, **fields):
        def action():
            assert sup.start(argv, cwd=project, **fields).wait().success

        return each_timed(action, 20)

    contenders = {
        "sandboxed": runs(peers.ARGV, sandbox=True),
        "under bubblewrap": runs(wrapped),
        "plain": runs(peers.ARGV),
    }
    samples = interleave(contenders, rounds(25))
    title = "A sandboxed run, against the same under bubblewrap"
    figure.ratio(title, samples, "sandboxed", "under bubblewrap", at_most=1)
