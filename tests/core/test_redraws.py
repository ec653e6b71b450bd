"""Readable views leave out stale frames and nothing else."""

import sys

import pytest

THREE_ROWS = r"""
for step in range(600):
    if step == 300:
        print({!r}, end="")
    elif step:
        print("\033[3A", end="")
    for name in ("fetch", "build", "test"):
        print(f"{{name}}: step {{step}}")
"""
RICH = """
import os
from rich.progress import Progress
with Progress(auto_refresh=False) as progress:
    tasks = [progress.add_task(name, total=50) for name in ("fetch", "build", "test")]
    for step in range(50):
        for task in tasks:
            progress.advance(task)
        progress.refresh()
        if step == 10:
            progress.console.print("a line of the log")
        if step == 20:
            os.write(2, b"mind the gap\\n")
"""
TQDM = """
import sys
from tqdm import tqdm
bars = [tqdm(total=50, desc=name, mininterval=0, miniters=1) for name in ("fetch", "build", "test")]
for step in range(50):
    for bar in bars:
        bar.update()
    if step == 10:
        tqdm.write("a line of the log")
    if step == 20:
        print("mind the gap", file=sys.stderr)
for bar in bars:
    bar.close()
"""


def finished(sup, argv, **fields):
    run = sup.start(argv, **fields)
    assert run.wait(50).success
    return run


@pytest.mark.parametrize("view", ["summary", "page"])
@pytest.mark.parametrize("warning", ["\033[3Alow on disk\n", "low on disk\n\033[3A"])
def test_a_redraw_of_several_rows_leaves_the_warning_and_the_last_frame(sup, view, warning):
    run = finished(sup, [sys.executable, "-c", THREE_ROWS.format(warning)])
    output = run.read(view=view)
    assert output.stdout == "low on disk\nfetch: step 599\nbuild: step 599\ntest: step 599\n"
    assert output.redrawn_bytes + len(output.stdout) == len(run.output().replace(b"\033[3A", b""))
    assert run.read(view=view, grep="^build: step 17$").matches == 1


@pytest.mark.parametrize("program", [RICH, TQDM], ids=["rich", "tqdm"])
def test_the_bars_of_real_libraries_collapse_and_their_messages_stay(sup, program):
    environment = {"TERM": "xterm-256color"}
    run = finished(sup, [sys.executable, "-c", program], stdin="pty", env=environment)
    log, stray, *bars = run.read().stdout.splitlines()
    assert log == "a line of the log" and stray.endswith("mind the gap")
    assert [bar.split()[0].rstrip(":") for bar in bars] == ["fetch", "build", "test"]
    assert all("100%" in bar for bar in bars)
    assert run.read(grep="build.* 50%").matches


@pytest.mark.parametrize(
    ("printed", "shown", "pattern"),
    [
        (r"error: version 1.2\r found\n", "error: version 1.2\n found\n", "version 1.2"),
        (r"id,name\r1,ann\r2,bob\r", "id,name\n1,ann\n2,bob", "^1,ann$"),
    ],
)
def test_text_before_a_lone_return_is_shown_and_found(sup, printed, shown, pattern):
    run = finished(sup, ["printf", printed])
    assert (run.read().stdout, run.read().redrawn_bytes) == (shown, None)
    assert run.read(grep=pattern).matches == 1


def test_a_page_of_a_live_run_holds_back_what_may_be_a_counter(sup):
    script = r"printf 'first\nstep 1\rstep 2\r'; read; printf 'step %d\r' $(seq 3 20); echo"
    run = sup.start(script, shell=True, stdin="pipe")
    early = run.poll(until_output="step 2", wait_s=30, view="page")
    run.send("\n", wait_s=30)
    assert (early.stdout, run.read(early.cursor, view="page").stdout) == ("first\n", "step 20\n")
