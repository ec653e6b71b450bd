"""`limit`, `prune`, `targets` and `doctor`."""

import pytest

import runward


def test_the_limit_is_shown_set_and_lifted_for_one_workspace(cli, sup):
    assert (cli("limit", "2").stdout, sup.max_running()) == ("2\n", 2)
    assert cli.json("limit")["max_running"] == 2
    assert cli("limit", "--workspace", "other").stdout == "none\n"
    assert "at least 1" in cli("limit", "0", code=1).stderr
    assert "none" in cli("limit", "many", code=2).stderr
    assert (cli("limit", "none").stdout, sup.max_running()) == ("none\n", None)


def test_prune_removes_only_finished_work_and_only_when_told(cli, sup):
    sup.run(["echo", "old"])
    running = sup.start(["sleep", "30"])
    everything = ["--older-than", "0", "--keep-status", "0"]
    assert cli.json("prune")["removed"] == 0
    assert cli("prune", *everything, "--dry-run").stdout.startswith("Would remove 1 record ")
    assert len(sup.list()) == 2
    assert cli.json("prune", *everything)["removed"] == 1
    assert [status.id for status in sup.list()] == [running.id]
    running.stop()


def test_targets_says_what_this_machine_can_and_cannot_do(cli, sup, monkeypatch):
    assert cli.json("targets") == [target.to_json() for target in sup.targets()]
    assert "denied" in cli("targets", "--target", "unlisted", code=1).stderr
    monkeypatch.setenv("RUNWARD_FORCE_FALLBACK", "1")
    shown = cli("targets").stdout
    assert runward.__version__ in shown and "whole_tree" in shown.partition("cannot:")[2]


def test_doctor_tries_a_real_stop_and_leaves_nothing(cli, home, mode):
    report = cli.json("doctor")
    levels = {finding["check"]: finding["level"] for finding in reversed(report["checks"])}
    assert report["ok"]
    assert levels["supervision"] == ("ok" if mode == "pidfd" else "warning")
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    "settings",
    ["\nnot toml\n", "[policy]\ndefault = 'perhaps'\n", "[targets.a]\nkind = 'pigeon'\n"],
)
def test_doctor_names_the_line_of_a_mistake_in_the_settings(cli, home, settings):
    home.mkdir()
    (home / "config.toml").write_text(settings)
    lines = cli("doctor", code=1).stdout.splitlines()
    (problem,) = [line for line in lines if line.startswith("problem")]
    assert "config.toml" in problem and "line 2" in problem


def test_doctor_reports_a_state_directory_that_cannot_be_made(cli, monkeypatch):
    monkeypatch.setenv("RUNWARD_HOME", "/dev/null/home")
    assert "RUNWARD_HOME" in cli("doctor", code=1).stdout
