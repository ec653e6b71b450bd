"""Capturing, polling and searching large output."""

import shlex
import subprocess
import time

from harness import each_timed, interleave, proc_field, timed

FLOOD = "head -c 1000000000 /dev/zero"


def build_log(size):
    line = "%09.0f Compiling a module of the project, with no warnings so far"
    half = f"seq -f '{line}' 10000000 | head -c {size // 2 - 20}; echo"
    return f"{half}; echo 'error: needle'; {half}"


def test_capture(figure, rounds, sup, tmp_path):
    peaks = []

    def ours():
        began = time.perf_counter()
        status = sup.start(FLOOD, shell=True, max_output_bytes=2 << 30).wait()
        taken = time.perf_counter() - began
        assert (status.stdout_bytes, status.stdout_dropped_bytes) == (10**9, 0)
        peaks.append(proc_field(f"{status.runner_pid}/status", "VmHWM"))
        sup.prune(older_than_s=0, keep_status_s=0)
        return taken

    def cat():
        command = f"{FLOOD} | cat > {shlex.quote(str(tmp_path / 'copy'))}"
        taken = timed(lambda: subprocess.run(["bash", "-c", command], check=True))()
        (tmp_path / "copy").unlink()
        return taken

    samples = interleave({"runward": ours, "cat": cat}, rounds(9))
    figure.ratio("Capturing 1 GB, against cat to a file", samples, *samples, at_most=1.5)
    figure.value("Peak memory of the runner meanwhile", max(peaks) / 1024, "MiB", at_most=8)


def logged(sup, size):
    run = sup.start(build_log(size), shell=True)
    assert run.wait().stdout_dropped_bytes == 0
    return run


def test_poll(figure, rounds, sup):
    runs = {"64 MiB": logged(sup, 64 << 20), "64 KiB": logged(sup, 64 << 10)}
    samples = interleave({name: each_timed(run.poll, 50) for name, run in runs.items()}, rounds(20))
    figure.ratio("Default poll of a 64 MiB log, against 64 KiB", samples, *runs, at_most=2)


def test_grep(figure, rounds, sup, tmp_path):
    run = logged(sup, 64 << 20)
    (tmp_path / "log").write_bytes(run.output())

    def ours():
        assert run.read(grep="error: needle").matches == 1

    def theirs():
        argv = ["grep", "-n", "-C2", "error: needle", tmp_path / "log"]
        subprocess.run(argv, stdout=subprocess.PIPE, check=True)

    samples = interleave({"runward": timed(ours), "GNU grep": timed(theirs)}, rounds(30))
    figure.ratio("grep of a 64 MiB log, against GNU grep", samples, *samples, at_most=2)
