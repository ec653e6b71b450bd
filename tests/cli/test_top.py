"""`runward top`, and `ps`, on a real terminal of 80 columns."""

import re
import sys
import termios

import pytest

import runward
from support import RUNWARD, eventually, trees

SERVER = """\
import os, socket, time
held = socket.create_server(("127.0.0.1", int(os.environ["PORT"])))
print("first line\\n[bold]serving", flush=True)
time.sleep(50)
"""


@pytest.fixture
def web(sup):
    fields = {"port": "auto", "restart": "on_failure", "timeout_s": 50}
    run = sup.start([sys.executable, "-c", SERVER], name="web", **fields)
    run.wait(30, until_ready=True)
    run.wait(30, until_output="serving")
    yield run
    run.stop()


class Screen:
    """`top` as a run on a terminal, in a state directory that it does not look at."""

    def __init__(self, outer):
        fields = {"stdin": "pty", "rows": 24, "cols": 80, "timeout_s": 55}
        self.run = outer.start([RUNWARD, "top"], env={"TERM": "xterm-256color"}, **fields)

    def expect(self, pattern):
        text = ""

        def is_shown():
            nonlocal text
            text = self.run.poll(view="screen", wait_s=0.1).stdout
            return re.search(pattern, text, re.M)

        try:
            return eventually(is_shown, 30)
        except AssertionError:
            pytest.fail(f"{pattern} is not on the screen:\n{text}")

    def press(self, key):
        self.run.send(**({"text": key} if len(key) == 1 else {"keys": [key]}), wait_s=0)


@pytest.fixture
def screen(tmp_path):
    with runward.Supervisor(home=tmp_path / "outer") as outer:
        screen = Screen(outer)
        yield screen
        screen.run.stop()


def test_it_shows_every_workspace_and_restarts_and_stops_what_is_selected(sup, web, screen):
    worker = sup.start("echo working; exec sleep 50", shell=True, name="worker", workspace="other")
    tree = trees.await_sleepers(worker, 1)
    port = web.status().port
    screen.expect(rf"web +default +ready +0 +{port} +\d+% +[\d.]+M +\[bold\]serving")
    screen.expect(r"worker +other +running +0 +- .* working")
    screen.expect(r"^first line")

    screen.press("r")
    screen.expect(r"Restart web in default\?")
    screen.press("y")
    screen.expect(r"web +default +ready +1 ")
    screen.expect(r"^\[runward: attempt 2")

    screen.press("down")
    screen.expect(r"^working")
    screen.press("r")
    screen.expect(r"Restart worker in other\?")
    screen.press("n")
    screen.expect(r"\A(?![\s\S]*y/n)")
    screen.press("s")
    screen.expect(r"Stop worker in other\?")
    screen.press("y")
    screen.expect(r"worker +other +stopped +0 ")
    assert trees.survivors(tree) == []

    screen.press("q")
    assert screen.run.wait(30).exit_code == 0
    assert web.status().ready


def test_a_search_narrows_the_table_or_the_log_and_help_names_the_keys(sup, web, screen):
    worker = sup.start("seq 60; echo one; echo two; exec sleep 50", shell=True, name="squirrel")
    screen.expect(r"squirrel +default")

    # Its letters are also the keys to stop, to quit and to restart.
    screen.run.send("/sqUirr", keys=["enter"], wait_s=0)
    screen.expect(r"/sqUirr: 1 of 2 rows(?![\s\S]*web +default)[\s\S]*^one")
    screen.run.send("\t/tw", wait_s=0)
    screen.expect(r"/tw: 1 of 62 recent lines.*\ntwo")
    screen.press("escape")
    screen.expect(r"/sqUirr: 1 of 2 rows[\s\S]*^one")
    screen.press("escape")
    screen.expect(r"web +default")

    screen.press("?")
    screen.expect(r"/ +Search the table[\s\S]*100% is one core")
    screen.press("q")
    screen.expect(r"\A(?![\s\S]*one core)")
    screen.press("s")
    screen.expect(r"Stop squirrel in default\?")
    assert worker.stop().was_running


def test_the_log_keeps_to_its_end_as_the_table_grows_until_the_user_scrolls_back(sup, screen):
    talker = sup.start("seq 60; exec timeout 50 cat", shell=True, name="talker", stdin="pipe")
    screen.expect(r"^60")
    other = sup.start(["sleep", "50"], name="other")
    screen.expect(r"other +default")
    talker.send("later\n", wait_s=0)
    screen.expect(r"^later")

    screen.press("tab")
    screen.press("home")
    screen.expect(r"^1\b")
    talker.send("latest\n", wait_s=0)
    screen.expect(r"talker .*latest[\s\S]*^1\b")
    screen.press("end")
    screen.expect(r"^latest")
    assert talker.stop().was_running and other.stop().was_running


def test_it_shows_a_batch_that_starts_later_with_its_tasks_lines(sup, screen):
    screen.expect("Nothing is running")
    batch = sup.start_batch(
        [{"command": "echo '[/x]' $((6 * 7)); exec sleep 50"}] * 2, concurrency=2
    )
    screen.expect(rf"{batch.id} +default +running 0/2")
    screen.expect(r"^1 \| \[/x\] 42")
    batch.stop()


def test_ctrl_c_gives_the_terminal_back_and_a_pipe_is_refused(cli):
    terminal = cli.at_terminal("top")
    terminal.expect(b"Nothing is running")
    terminal.type(b"\x03")
    assert terminal.finish() == 0
    assert termios.tcgetattr(terminal.slave) == terminal.first_settings
    assert "needs a terminal" in cli("top", code=2).stderr


def test_only_top_loads_the_terminal_library(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    loaded = cli("--help").stderr
    assert "runward.cli.flags" in loaded and "textual" not in loaded


@pytest.mark.parametrize("flags", [(), ("--all-workspaces",)])
def test_ps_shows_ports_memory_and_the_last_line_in_80_columns(cli, sup, web, flags):
    sup.run(["sh", "-c", "kill -SEGV $$"], name="a-name-" * 8)
    terminal = cli.at_terminal("ps", *flags, size=(24, 80))
    assert terminal.finish() == 0
    _, _, row, beneath, _ = lines = terminal.lines()
    assert max(map(len, lines)) <= 80
    assert re.search(rf"{web.id} +web .* ready .* {web.status().port} +[\d.]+M", row)
    assert beneath == "  └ [bold]serving"

    assert cli("ps").stdout.splitlines()[2].endswith("  [bold]serving")
    assert cli.json("ps")[1]["ports"] == [web.status().port]
