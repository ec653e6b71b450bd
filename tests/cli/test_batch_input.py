"""What `runward batch` says of its input before it runs anything."""

import json
import resource
import subprocess

import pytest


def test_a_place_in_an_option_is_said_to_be_left_as_text(cli):
    done = cli("batch", "-e", "GPU={}", "-c", "echo $GPU", ":::", "a")
    assert done.stdout == "{} a\n"
    assert "{} is left as text: it stands for no value in -e GPU" in done.stderr


@pytest.mark.parametrize("words", [["--", "echo"], []])
def test_more_input_than_the_limit_is_refused_without_reading_it_all(cli, words):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_AS, (1_700_000_000,) * 2)

    with subprocess.Popen(["seq", "50000000"], stdout=subprocess.PIPE) as feeder:
        options = {"stdin": feeder.stdout, "preexec_fn": limit_memory}
        done = cli("batch", "--dry-run", *words, code=125, **options)
        assert feeder.poll() is None
    assert "a batch has at most 1,000,000 tasks" in done.stderr


def test_a_file_without_tasks_is_pointed_out(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("name,url\n")
    assert "rows.csv holds no tasks" in cli("batch", "rows.csv", "--", "echo", "{url}").stderr


@pytest.mark.parametrize(
    ("tasks", "flags", "said"),
    [
        ([{"name": "a", "depends_on": "b"}, {"name": "b", "depends_on": "a"}], [], "cycle"),
        ([{"name": "a"}, {"name": "a"}], [], "both named"),
        ([{}, {"name": "0"}], [], "both named"),
        ([{"depends_on": ["b"]}], [], "not in the batch"),
        ([{"lifetime": "detached"}], [], "cannot be detached"),
        ([{}], ["--target", "nowhere"], "nowhere"),
        ([{}], ["--detach", "--lifetime", "owner"], "must outlive"),
    ],
)
def test_a_dry_run_refuses_what_a_start_does(cli, tasks, flags, said):
    text = "\n".join(json.dumps({"command": "true", **task}) for task in tasks)
    dry, real = (cli("batch", *flags, *how, input=text, code=125) for how in (["--dry-run"], []))
    assert said in dry.stderr
    assert (dry.stdout, dry.stderr) == ("", real.stderr)


def test_a_dry_run_of_a_sound_plan_stores_nothing(cli, home):
    text = '{"name": "a", "command": "x \\udcff"}\n{"command": "y", "depends_on": "a"}\n'
    assert cli("batch", "--dry-run", input=text).stdout == "x \udcff\ny\n"
    assert not home.exists()
