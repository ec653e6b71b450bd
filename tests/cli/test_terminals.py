"""What only shows on a real terminal."""

import signal
import sys
import termios

from support import RUNWARD, eventually, processes, trees

DETACH = b"\x1d"


def is_restored(terminal):
    return termios.tcgetattr(terminal.slave) == terminal.first_settings


def test_ctrl_c_ends_the_tree_and_the_shells_loop(cli, sup):
    tree = "(setsid sleep 30 &); echo ready; sleep 30"
    loop = f"for _ in 1 2; do '{RUNWARD}' run -c '{tree}'; done"
    terminal = cli.at_terminal("-c", loop, program="bash")
    terminal.expect(b"ready")
    pids = trees.await_sleepers(sup.get(sup.list()[0].id), 2)
    terminal.type(b"\x03")
    assert terminal.finish() == -signal.SIGINT
    assert trees.survivors(pids) == []
    assert [status.outcome for status in sup.list()] == ["stopped"]


def test_typed_lines_reach_the_program(cli):
    terminal = cli.at_terminal("run", "tr", "a-z", "A-Z")
    terminal.type(b"typed\n\x04")
    assert terminal.finish() == 0
    assert b"TYPED" in terminal.seen


def test_a_background_job_does_not_take_the_shells_keys(cli):
    script = f"set -m; '{RUNWARD}' run cat & wait; read line; echo shell-got-$line"
    terminal = cli.at_terminal("-c", script, program="bash")
    terminal.type(b"it\n")
    terminal.expect(b"shell-got-it")
    assert terminal.finish() == 0


def test_ctrl_z_suspends_the_program_too(cli, sup):
    terminal = cli.at_terminal("run", "-c", "echo ready; exec sleep 30")
    terminal.expect(b"ready")
    pids = (terminal.process.pid, sup.list()[0].pid)
    terminal.type(b"\x1a")
    eventually(lambda: all(processes.stat(pid)[0] == "T" for pid in pids))
    terminal.process.send_signal(signal.SIGCONT)
    eventually(lambda: all(processes.stat(pid)[0] != "T" for pid in pids))
    terminal.type(b"\x03")
    assert terminal.finish() == -signal.SIGINT


def test_run_lends_its_terminal_to_a_pty_run(cli):
    script = "trap 'stty size; exit 6' INT; stty size; read x </dev/tty; echo got-$x; read x"
    terminal = cli.at_terminal("run", "--stdin", "pty", "sh", "-c", script, size=(30, 100))
    terminal.expect(b"30 100")
    terminal.type(b"it\r")
    terminal.expect(b"got-it")
    terminal.type(b"\x03")
    assert terminal.finish() == 6
    assert is_restored(terminal)


def test_attach_joins_resizes_and_leaves_a_session(cli, sup):
    run = sup.start(["sh"], stdin="pty", env={"PS1": "prompt> ", "ENV": ""})
    run.send("x=kept; echo ear$?lier\n", until_output="ear0lier", wait_s=30)
    terminal = cli.at_terminal("attach", run.id, size=(30, 100))
    terminal.expect(b"ear0lier")
    terminal.type(b"stty size\r")
    terminal.expect(b"30 100")
    terminal.type(b"until [ \"$(stty size)\" = '40 90' ]; do sleep .01; done; echo re$?sized\r")
    termios.tcsetwinsize(terminal.master, (40, 90))
    terminal.expect(b"re0sized")
    terminal.type(DETACH)
    assert terminal.finish() == 0
    assert is_restored(terminal)

    again = cli.at_terminal("attach", run.id)
    again.expect(b"prompt>")
    again.type(b"echo $x-$x; exit 5\r")
    assert again.finish() == 5
    assert b"kept-kept" in again.seen and is_restored(again)
    assert "runward logs" in cli("attach", run.id, code=125).stderr


def test_attach_hides_queries_and_undoes_a_full_screen_when_it_is_ended(cli, sup):
    script = r"echo ready; read x; printf '\033[?1049h\033[6nfull'; sleep 30"
    run = trees.start_ready(sup, script, stdin="pty")
    terminal = cli.at_terminal("attach", run.id)
    terminal.expect(b"ready")
    terminal.type(b"\r")
    terminal.expect(rb"\x1b\[\?1049hfull")
    terminal.process.terminate()
    assert terminal.finish() == 143
    assert b"\x1b[?1049l" in terminal.seen and is_restored(terminal)
    assert run.stop().was_running


def test_a_flood_does_not_keep_a_person_from_leaving(cli, sup):
    run = sup.start(["yes", "flood"], stdin="pty", timeout_s=30)
    terminal = cli.at_terminal("attach", run.id, "--detach-key", "ctrl-q")
    terminal.expect(b"flood")
    terminal.type(b"\x11")
    assert terminal.finish() == 0
    assert run.stop().was_running


def test_attach_passes_lines_to_a_pipe_and_leaves_it_open(cli, sup):
    run = sup.start([sys.executable, "-uc", "while 1: print(input().upper())"], stdin="pipe")
    for word, leave in ((b"one", b"\x03"), (b"two", b"\x04")):
        terminal = cli.at_terminal("attach", run.id)
        terminal.expect(b"attached")
        terminal.type(word + b"\n")
        terminal.expect(word.upper())
        terminal.type(leave)
        assert terminal.finish() == 0
    assert run.stop().was_running


def test_the_progress_bar_shows_rate_and_time_left_and_leaves_no_trace(cli, tmp_path):
    (tmp_path / "jobs").write_text(f"printf unended\nfalse\n{trees.gated('go')}; echo last\n")
    terminal = cli.at_terminal("batch", "-j1", "jobs")
    terminal.expect(rb"\[#+-+\] 2/3  1 failed  ([\d,.]+/s|\S+ each)  \S+ left  1 running")
    (tmp_path / "go").touch()
    assert terminal.finish() == 1
    lines = terminal.lines()
    assert lines[:2] == ["unended", "last"]
    assert all(line.startswith("runward: ") for line in lines[2:-1]) and lines[-1] == ""


def test_the_bar_fits_a_narrow_terminal_and_ctrl_c_stops_the_batch(cli, sup):
    terminal = cli.at_terminal("batch", "-j2", "--", "sleep", ":::", *["30"] * 4, size=(24, 12))
    assert len(terminal.expect(rb"\r\x1b\[K(0/4[^\r]*)\r")[1]) < 12
    terminal.type(b"\x03")
    assert terminal.finish() == -signal.SIGINT
    assert b"4 stopped" in terminal.seen
    assert sup.list_batches()[0].outcome == "stopped"


def test_a_batch_does_not_silently_wait_for_typed_tasks(cli):
    terminal = cli.at_terminal("batch", "--", "echo")
    assert terminal.finish() == 125
    assert b"Give a FILE" in terminal.seen


def test_a_table_fits_the_screen(cli, sup):
    sup.run(["echo", "界" * 100], cwd="/")
    terminal = cli.at_terminal("ps", size=(24, 80))
    assert terminal.finish() == 0
    row = terminal.lines()[1]
    assert row.endswith("…") and 78 <= len(row) + row.count("界") <= 80
