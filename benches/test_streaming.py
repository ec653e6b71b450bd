"""`runward batch` on long and slow input: time to the first task, memory, and throughput."""

import subprocess
import time

import pytest

from harness import interleave, proc_field, timed
from support import RUNWARD, eventually

MILLION = 1_000_000


def numbers(directory, count, form="{}"):
    path = directory / f"lines{count}"
    path.write_text("".join(f"{form.format(number)}\n" for number in range(count)))
    return path


def test_the_first_task_of_a_stream(figure, rounds, sup):
    def first_task():
        began = time.time()
        argv = [RUNWARD, "batch", "--stream", "--", "echo"]
        with subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        ) as process:
            process.stdin.write(b"a\n")
            process.stdout.readline()
        return sup.get(f"{sup.list_batches()[0].id}/0").status().started_at.timestamp() - began

    help_only = [RUNWARD, "batch", "--help"]
    contenders = {
        "the first task": first_task,
        "batch --help": timed(lambda: subprocess.run(help_only, capture_output=True, check=True)),
    }
    samples = interleave(contenders, rounds(30))
    title = "`--stream`: the first task's start, against the command's own start-up"
    figure.ratio(title, samples, *contenders, at_most=1.5)


def test_throughput_of_a_stream(figure, rounds, sup, tmp_path):
    def command(*flags):
        argv = [RUNWARD, "batch", "-j2", *flags, numbers(tmp_path, 20_000), "--", "/bin/true", "-"]
        return timed(lambda: subprocess.run(argv, check=True))

    samples = interleave({"closed": command(), "streamed": command("--stream")}, rounds(5))
    figure.ratio("`--stream`: throughput, against a closed batch", samples, *samples, at_least=0.95)


def test_a_million_streamed(figure, sup, tmp_path):
    argv = [RUNWARD, "batch", "-j2", "--stream", numbers(tmp_path, MILLION), "--", "/bin/true", "-"]
    peak = 0
    with subprocess.Popen(argv) as process:
        batch = sup.get_batch(eventually(sup.list_batches)[0].id)
        while batch.wait(1).succeeded < MILLION - 20_000:
            peak = proc_field(f"{process.pid}/status", "VmHWM")
    assert (process.returncode, batch.status().succeeded) == (0, MILLION)
    figure.value(
        "`--stream`: the command's memory for 1,000,000 lines", peak / 1024, "MiB", at_most=60
    )


@pytest.mark.parametrize(
    ("kind", "form", "template"),
    [("values", "{}", ["--", "sleep", "60"]), ("commands", "sleep 60 0.{}", [])],
)
def test_a_million_checked(figure, sup, tmp_path, kind, form, template):
    # GNU time, since a child of ours would begin with our own peak.
    argv = [
        "/usr/bin/time",
        "-f%M",
        RUNWARD,
        "batch",
        "-d",
        "-j1",
        numbers(tmp_path, MILLION, form),
    ]
    began = time.perf_counter()
    done = subprocess.run([*argv, *template], capture_output=True, text=True, check=True)
    seconds = time.perf_counter() - began
    assert sup.get_batch(done.stdout.strip()).stop(30).status.total == MILLION

    figure.value(
        f"A checked file of 1,000,000 {kind}: until it has started", seconds, "s", at_most=3
    )
    figure.value(
        f"A checked file of 1,000,000 {kind}: memory", int(done.stderr) / 1024, "MiB", at_most=150
    )
