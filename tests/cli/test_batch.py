import json
import os
import signal
import subprocess

import pytest

from support import RUNWARD, eventually, trees
from support.state import stored_bytes

AWKWARD = [
    "two words",
    "it's",
    '"q"',
    "$(touch pwned)",
    "`touch pwned`",
    "a\nb",
    "*",
    "{}",
    "\udcff",
]


def only_batch(sup):
    (status,) = eventually(sup.list_batches)
    return sup.get_batch(status.id)


def begin_batch(cli, lines, *args):
    process = cli.begin("batch", *args, stdin=subprocess.PIPE)
    with process.stdin:
        process.stdin.write("".join(f"{line}\n" for line in lines).encode())
    return process


def test_a_file_of_commands_runs_and_says_nothing_of_its_own(cli, tmp_path):
    (tmp_path / "jobs").write_text("# a note\necho a | tr a A\n\necho b >&2\n")
    done = cli("batch", "jobs")
    assert (done.stdout, done.stderr) == ("A\n", "b\n")


def test_no_input_is_no_work(cli):
    assert cli("batch", "--", "false").stdout == ""


@pytest.mark.parametrize(
    "template",
    [
        ["--", "printf", r"%s\0"],
        ["--", "sh", "-c", r"printf '%s\0' {}"],
        ["--", "env", "A=1", "bash", "-euo", "pipefail", "-c", r'printf "%s\0" "{}"'],
        ["-c", r"printf '%s\0' '{}'"],
    ],
)
def test_a_value_reaches_the_program_unchanged_and_never_as_code(cli, tmp_path, template):
    values = "".join(f"{value}\0" for value in AWKWARD)
    assert cli("batch", "-0", "-k", *template, input=values).stdout == values
    assert not (tmp_path / "pwned").exists()


def test_output_comes_as_tasks_finish_or_in_input_order(cli, tmp_path):
    process = begin_batch(cli, [f"{trees.gated('go')}; echo slow", "echo quick"], "-j2")
    assert process.stdout.readline() == b"quick\n"
    (tmp_path / "go").touch()
    assert (process.stdout.read(), process.wait()) == (b"slow\n", 0)

    lines = [f"{trees.gated('last')}; echo 0", *(f"echo {n}" for n in range(1, 1500)), "touch last"]
    ordered = cli("batch", "-j2", "-k", input="\n".join(lines)).stdout
    assert ordered.split() == [str(number) for number in range(1500)]


def test_ordered_output_does_not_wait_for_the_end(cli, tmp_path):
    process = begin_batch(cli, ["echo first", trees.gated("go")], "-k")
    assert process.stdout.readline() == b"first\n"
    (tmp_path / "go").touch()
    assert process.wait() == 0


def test_output_is_whole_and_unmixed_whatever_the_cap(cli, home):
    script = "head -c 2500000 /dev/zero | tr '\\0' {}"
    done = cli("batch", "-j3", "--max-output-bytes", "1K", "-c", script, input="a\nb\nc\n")
    blocks = [done.stdout[at : at + 2_500_000] for at in range(0, len(done.stdout), 2_500_000)]
    assert sorted(blocks) == [letter * 2_500_000 for letter in "abc"]
    assert stored_bytes(home) < 1_000_000


def test_tags_name_each_line(cli):
    done = cli("batch", "-k", "--tag", "-c", r"printf '%s\nend'", ":::", "a", "b")
    assert done.stdout == "a\ta\na\tend\nb\tb\nb\tend\n"


def test_short_and_long_outputs_keep_their_order_and_their_bytes(cli):
    sizes = [40_000 if number % 25 == 24 else number for number in range(100)]
    line = r"printf '%*s\377\n' {} out; printf '%s\355\263\277' {} >&2"
    argv = [RUNWARD, "batch", "-k", "-c", line, ":::"]
    printed = subprocess.check_output([*argv, *map(str, sizes)], stderr=subprocess.STDOUT)
    assert printed == b"".join(b"%*s\xff\n%d\xed\xb3\xbf" % (it, b"out", it) for it in sizes)


def test_failures_are_summarised_and_retry_runs_only_them(cli, sup, tmp_path):
    values = "".join(f"{number}\n" for number in range(13))
    failed = cli("batch", "-c", "[ {} = 0 -o -e mended ] && echo {}", input=values, code=1)
    batch = only_batch(sup)
    assert failed.stderr.count("exited with code 1") == 10
    assert f"{batch.id}/1 " in failed.stderr and "and 2 more" in failed.stderr
    assert "1 succeeded, 12 failed" in failed.stderr
    (tmp_path / "mended").touch()
    assert sorted(map(int, cli("retry", batch.id).stdout.split())) == list(range(1, 13))
    assert cli("retry", batch.id).stdout == ""


def test_json_tasks_have_dependencies_and_json_output_has_every_task(cli):
    tasks = [
        {"name": "build", "command": "echo built; exit 2"},
        {"name": "test", "argv": ["true"], "depends_on": ["build"]},
        ["echo", "alone"],
    ]
    *ran, batch = cli.json_lines("batch", "-k", input="\n".join(map(json.dumps, tasks)), code=1)
    assert [(task["outcome"], task["stdout"]) for task in ran] == [
        ("exited", "built\n"),
        ("skipped", ""),
        ("exited", "alone\n"),
    ]
    assert (batch["outcome"], batch["failed"], batch["skipped"]) == ("failed", 1, 1)


def test_options_reach_the_batch(cli):
    flags = ["-j1", "--retries", "1", "--max-failures", "1", "--timeout", "50ms"]
    first, second, _ = cli.json_lines("batch", *flags, "--", "sleep", ":::", "30", "30", code=1)
    assert (first["outcome"], first["attempt"], second["outcome"]) == ("timeout", 2, "skipped")


def test_a_dry_run_prints_commands_that_a_shell_reads_back(cli, sup):
    values = "".join(f"{value}\0" for value in AWKWARD)
    script = cli("batch", "--dry-run", "-0", "--", "printf", r"%s\0", input=values).stdout
    assert subprocess.check_output(["sh", "-c", script]) == os.fsencode(values)
    assert sup.list_batches() == []


def test_values_do_not_depend_on_the_locale(cli):
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for flag, shown in (("--tag", "é\té\n"), ("--dry-run", "echo 'é'\n")):
        assert cli("batch", flag, "--", "echo", input="é\n", env=ascii_only).stdout == shown


def test_a_detached_batch_and_its_retry_outlive_the_command(cli, sup):
    batch = sup.get_batch(cli("batch", "--detach", input="sleep 30\n").stdout.strip())
    assert "conflict" in cli("retry", batch.id, code=125).stderr
    assert batch.stop().was_running
    assert cli.json("retry", "--detach", batch.id)["round"] == 2
    assert batch.stop().was_running


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_it_all_and_prints_partial_output(cli, sup, number):
    process = begin_batch(cli, ["echo begun; (setsid sleep 30 &); sleep 30"] * 5000, "-j2")
    batch = only_batch(sup)
    tasks = [batch.task(index) for index in range(2)]
    assert [task.wait(30, until_output="begun").woke_on for task in tasks] == ["output"] * 2
    tree = set().union(*(trees.await_sleepers(task, 2) for task in tasks))
    process.send_signal(number)
    assert (process.stdout.read(), process.wait()) == (b"begun\nbegun\n", 128 + number)
    assert b"5,000 stopped" in process.stderr.read()
    assert (trees.survivors(tree), batch.status().outcome) == ([], "stopped")


def test_a_closed_pipe_stops_the_batch(cli, sup):
    process = begin_batch(cli, ["echo x; sleep .01"] * 3000, "-j2")
    process.stdout.readline()
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (141, b"")
    assert only_batch(sup).status().outcome == "stopped"


def test_the_batch_ends_with_a_killed_command(cli, sup):
    process = begin_batch(cli, ["sleep 30"] * 3)
    batch = only_batch(sup)
    process.kill()
    assert batch.wait(30).outcome == "stopped"


def test_a_batch_whose_keeper_dies_is_reported_lost(cli, sup, tmp_path):
    process = begin_batch(cli, ["echo done", trees.gated("go"), "true"], "-j1")
    process.stdout.readline()
    os.kill(only_batch(sup).status().keeper_pid, signal.SIGKILL)
    (tmp_path / "go").touch()
    assert process.wait() == 1
    assert b"lost" in process.stderr.read()


@pytest.mark.parametrize(
    ("args", "text", "said"),
    [
        (["missing.txt"], "", "cannot read missing.txt"),
        (["echo", "{}"], "a", "put -- before"),
        (["-j0"], "true", "concurrency must be at least 1"),
        ([], '["true"]\n{"argv": ["true"], "depends_on": ["x"]}', '"x"'),
        (["--detach", "--lifetime", "owner"], "true", "outlive"),
    ],
)
def test_a_mistake_starts_nothing(cli, sup, args, text, said):
    assert said in cli("batch", *args, input=text, code=125).stderr
    assert sup.list_batches() == []


@pytest.mark.parametrize("flags", [[], ["--line-buffer"], ["-k"]])
def test_a_batch_that_waits_for_leftovers_says_so_while_it_waits(cli, sup, flags):
    command = "if [ {} = a ]; then setsid sleep 40 & fi"
    process = cli.begin("batch", *flags, "--pool", "GPU=0", "-c", command, ":::", "a", "b")
    assert b"value stays taken" in process.stderr.readline()
    batch = only_batch(sup)
    assert batch.status().queued == 1

    batch.task(0).stop()
    assert process.wait(30) == 0 and b"value stays taken" not in process.stderr.read()
