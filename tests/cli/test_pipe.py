"""`runward batch --pipe`: each task reads a part of the input."""

import os
import random
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runward.cli.batch.plans import parts
from support import eventually

CHUNKS = st.lists(st.text("ab\n", min_size=1, max_size=12).map(str.encode), max_size=12)


@given(CHUNKS, st.integers(1, 9))
def test_parts_are_whole_lines_however_the_input_arrives(chunks, size):
    lines = b"".join(chunks).splitlines(keepends=True)
    groups = [b"".join(lines[at : at + size]) for at in range(0, len(lines), size)]
    assert list(parts.by_count(chunks, b"\n", size)) == groups

    cut = list(parts.by_size(chunks, b"\n", size))
    assert cut == list(parts.by_size([b"".join(chunks)], b"\n", size))
    assert [line for part in cut for line in part.splitlines(keepends=True)] == lines
    assert all(len(part) <= size or len(part.splitlines()) == 1 for part in cut)


def test_any_bytes_arrive_unchanged(cli, tmp_path):
    data = b"\xef\xbb\xbfa\r\n\n\0" + random.Random(1).randbytes(300_000) + b"no end"
    (tmp_path / "data").write_bytes(data)
    copied = cli("batch", "--pipe", "--block", "64K", "-k", "data", "--", "cat")
    assert os.fsencode(copied.stdout) == data


def test_a_part_has_its_number_and_its_lines(cli):
    line = ("--pipe", "-0", "-n2", "-e", "PART={#}", "-c", "echo $PART $(tr '\\0' +)")
    *tasks, _ = cli.json_lines("batch", "-k", *line, input="a\0b\0c\n")
    shown = [(task["labels"]["lines"], task["stdout"]) for task in tasks]
    assert shown == [("1..2", "1 a+b+\n"), ("3..3", "2 c\n")]

    rehearsed = cli("batch", "--dry-run", "--pipe", "-n2", "--", "wc", "-l", input="a\nb\nc\n")
    assert rehearsed.stdout == "wc -l  # reads lines 1..2\nwc -l  # reads lines 3..3\n"


def test_a_task_starts_before_the_input_ends(cli, tmp_path):
    process = cli.begin("batch", "--pipe", "-n1", "-c", "cat >part{#}", stdin=subprocess.PIPE)
    process.stdin.write(b"early\n")
    process.stdin.flush()
    eventually((tmp_path / "part1").exists, 30)
    process.communicate(b"late\n", timeout=30)
    assert process.returncode == 0
    assert (tmp_path / "part2").read_text() == "late\n"


@pytest.mark.parametrize("is_resumed", [False, True])
def test_only_the_part_that_failed_runs_again(cli, tmp_path, is_resumed):
    line = ("--pipe", "-n1", "-c", 'read name; cat "$name"')
    (tmp_path / "a").write_text("first\n")
    assert cli("batch", "--name", "cats", *line, input="a\nb\n", code=1).stdout == "first\n"

    (tmp_path / "b").write_text("second\n")
    again = ("batch", "--resume", "cats", *line) if is_resumed else ("retry", "cats")
    assert cli(*again, input="a\nb\n").stdout == "second\n"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--block 1M -- cat", "--block needs --pipe"),
        ("--pipe --block 0 -- cat", "a size such as"),
        ("--pipe --block 1G -- cat", "at most 256M"),
        ("--pipe --block 1M -n2 -- cat", "either -n LINES or --block"),
        ("--pipe --input x -- cat", "no --input"),
        ("--pipe --colsep , -- cat", "reads no table"),
        ("--pipe -- cat {}", "a task reads its standard input"),
        ("--pipe -- cat ::: a b", "a file or standard input"),
        ("--pipe absent -- cat", "cannot read absent"),
        ("--pipe", "needs a command"),
    ],
)
def test_a_mistake_starts_nothing(cli, sup, line, said):
    assert said in cli("batch", *line.split(), input="a\n", code=125).stderr
    assert sup.list_batches() == []
