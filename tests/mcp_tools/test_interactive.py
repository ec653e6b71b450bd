"""Programs that ask for input, or would if they could."""

import shutil
import subprocess
import sys

import pytest

FULL_SCREEN = """
import curses

def menu(screen):
    chosen = 0
    while True:
        screen.erase()
        screen.addstr(0, 0, "%d by %d" % screen.getmaxyx())
        for row, fruit in enumerate(["apple", "pear"]):
            screen.addstr(2 + row, 4, ("* " if row == chosen else "  ") + fruit)
        if screen.getch() != curses.KEY_DOWN:
            return chosen
        chosen += 1

raise SystemExit(10 + curses.wrapper(menu))
"""


def test_a_python_repl_keeps_its_state_through_an_interrupt(client):
    started = client.call(
        "run_start", argv=[sys.executable, "-q"], stdin="pty", until_output=">>> ", wait_s=30
    )

    def send(until, **sent):
        reply = client.call(
            "run_input", run_id=started["run_id"], until_output=until, wait_s=30, **sent
        )
        assert reply["woke_on"] == "output"
        return reply["stdout"]

    send(">>> ", text="def double(n):\n    twice = n * 2\n    return twice\n\n")
    send("looping", text="while [print('loop' + 'ing')]:\n    while True: pass\n\n")
    assert "KeyboardInterrupt" in send(r"Interrupt\s+>>> ", keys=["ctrl-c"])
    assert send(r"42\s+>>> ", text="double(21)", keys=["enter"]) == "double(21)\n42\n>>> "
    ended = client.call("run_input", run_id=started["run_id"], keys=["ctrl-d"], wait_s=30)
    # Python 3.15 remembers the interrupt, and ends itself with that signal.
    assert ended["success"] or (sys.version_info >= (3, 15) and ended["signal"] == "SIGINT")


def test_a_full_screen_program_is_read_by_its_screen(client):
    screen = {"view": "screen", "wait_s": 30}
    argv = [sys.executable, "-c", FULL_SCREEN]
    drawn = client.call(
        "run_start", argv=argv, stdin="pty", rows=10, cols=40, until_output="pear", **screen
    )
    assert drawn["stdout"].splitlines() == ["10 by 40", "", "    * apple", "      pear"]
    run = {"run_id": drawn["run_id"]}
    moved = client.call("run_input", **run, keys=["down"], until_output=r"\*", **screen)
    assert moved["stdout"].splitlines()[2:] == ["      apple", "    * pear"]
    assert client.call("run_input", **run, text="q", wait_s=30)["exit_code"] == 11


def test_input_returns_the_response_alone_with_no_wait_given(client):
    command = "echo ready; while read word; do echo got $word; done"
    started = client.call(
        "run_start", command=command, stdin="pipe", until_output="ready\n", wait_s=30
    )
    run = {"run_id": started["run_id"]}
    assert "pty" in client.refusal("run_input", **run, text="unsent", view="screen")
    assert client.call("run_input", **run, text="a\n")["stdout"] == "got a\n"
    old = client.call("run_input", **run, text="b\n", until_output="ready|got a", wait_s=0.1)
    assert old["woke_on"] == "timeout"
    assert client.call("run_input", **run, eof=True, wait_s=30)["success"]
    assert client.refusal("run_input", **run, text="c\n").startswith("conflict")


def test_a_run_without_input_takes_a_signal_and_refuses_text(client):
    command = "trap 'echo reloaded; exit' HUP; echo ready; sleep 30 & wait"
    started = client.call("run_start", command=command, until_output="ready", wait_s=30)
    run = {"run_id": started["run_id"]}
    assert "pty" in client.refusal("run_input", **run, text="x")
    assert "nothing to send" in client.refusal("run_input", **run)
    assert "unknown key" in client.refusal("run_input", **run, keys=["hyper-x"])
    assert "reloaded" in client.call("run_input", **run, signal="HUP", wait_s=30)["stdout"]


@pytest.mark.parametrize(("command", "code"), [("cat", 0), ("read x </dev/tty", 1)])
def test_a_prompt_cannot_hang_a_run_without_input(client, command, code):
    assert client.call("run_start", command=command, wait_s=30)["exit_code"] == code


def test_a_prompt_on_the_terminal_can_be_answered(client):
    command = "read -sp 'Password: ' x </dev/tty; echo; echo ${#x} letters"
    asked = client.call("run_start", command=command, stdin="pty", until_output=": ", wait_s=30)
    reply = client.call("run_input", run_id=asked["run_id"], text="secret\n", wait_s=30)
    assert reply["stdout"] == "\n6 letters\n"


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("stdin", ["closed", "pty"])
def test_git_log_uses_no_pager(client, tmp_path, stdin):
    git = ["git", "-C", str(tmp_path), "-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "line\n" * 99], check=True)
    argv = [*git, "-c", "core.pager=sleep 30", "log"]
    reply = client.call("run_start", argv=argv, stdin=stdin, wait_s=20)
    assert (reply["success"], reply["stdout"].count("line")) == (True, 99)


def test_defaults_replace_the_servers_variables_and_env_replaces_them(client):
    command = "echo $PAGER $PYTHONUNBUFFERED ${GIT_TERMINAL_PROMPT-prompts}"

    def seen(**fields):
        return client.call("run_start", command=command, wait_s=30, **fields)["stdout"]

    assert seen() == "cat 1 0\n"
    assert seen(stdin="pty") == "cat 1 prompts\n"
    assert seen(env={"PAGER": "more"}) == "more 1 0\n"
    assert seen(clear_env=True) == "prompts\n"
    assert client.call("execute", command=command)["stdout"] == "cat 1 0\n"
