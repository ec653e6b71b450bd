"""A session carries a directory and variables, and changes nothing else about a command."""

import os
import signal
import stat
import sys

import pytest

import runward


@pytest.fixture
def sh(sup, tmp_path, monkeypatch):
    (tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)

    def run(command, session="s", **fields):
        return sup.run(command, shell=True, session=session, timeout_s=30, **fields)

    return run


@pytest.mark.parametrize(
    "command",
    [
        "cd a; export X=1",
        "cd a && export X=1 && /bin/true",
        "cd a; export X=1; exit 3",
        "cd a; export X=1; exec /bin/false",
        "set -e; cd a; export X=1; false; cd b",
        "set -eu; cd a; export X=1; /bin/false; cd b; /bin/true",
        "trap 'echo bye' EXIT; cd a; export X=1",
        "trap '' EXIT; cd a; export X=1",
        "trap - EXIT; cd a; export X=1",
        "export X=1; cd a || /bin/false",
        "go() { cd a; export X=1; }; go",
        "go() { trap 'echo bye' EXIT; cd a; export X=1; }; go",
        "echo 'cd a; X=1' >script; set -a; . ./script",
        'cd a; eval "$(echo true; echo export X=1)"',
        "export X=1; if true; then cd a; fi",
        "export X=1; { cd a; }",
        "export X=1; cd a # and; then",
        "cd a; export Y='; ls' X=1",
        "cd a; source /dev/stdin <<END\nexport X=1\nEND",
        "export X=0; cd a; X=1",
        "trap 'echo bye' EXIT; for n in {1..300}; do :; done; cd a; export X=1",
        "export X=1; /bin/true& cd a",
        "echo 'cd a; export X=1; false' >script; . ./script && /bin/true",
        "cd a; export X=1; (cd b; export X=2); cd b | cat",
    ],
)
def test_the_next_command_begins_where_this_one_ended(sh, tmp_path, command):
    assert sh(command).warnings == []
    after = sh("echo $X; pwd; env | grep -c -e '^__runward' -e ^BASH_ENV")
    assert (after.stdout.decode(), after.cwd) == (f"1\n{tmp_path}/a\n0\n", f"{tmp_path}/a")


CRASH = f"{sys.executable} -c 'import os; os.kill(os.getpid(), 11)'"


@pytest.mark.parametrize(
    "command",
    [
        "exit 7",
        "printenv BASH_ENV",
        "false",
        "false; echo $?; true | false; echo ${PIPESTATUS[@]}",
        "echo one two; echo $_ $0 $# $-",
        "trap 'echo bye $?' EXIT; (exit 5)",
        "set -e; trap 'echo bye $?' EXIT; cd .; false",
        "set -e; trap 'echo bye $?; exit 9' EXIT; cd .; exit 2",
        "trap 'echo failed' ERR; false; cd .",
        "set -x; cd .; echo traced",
        "exec >/dev/null; echo hidden; exec echo also",
        "true\nno-such-program",
        "echo (",
        "echo \\",
        "cat <<END\nnot closed",
        "kill -TERM $$",
        "cd .; kill -USR1 $$; cd .",
        "[[ ab =~ a(.) ]]; echo ${BASH_REMATCH[1]}; sleep 0 & wait $!",
        CRASH,
        f"cd . && A=1 {CRASH}",
        f"export A=1; {CRASH}",
    ],
)
def test_a_command_ends_and_prints_as_it_does_without_one(sh, command):
    def seen(done):
        return done.outcome, done.exit_code, done.signal, done.stdout, done.stderr, done.warnings

    assert seen(sh(command)) == seen(sh(command, session=None))


def test_a_stop_reaches_the_program_itself_and_changes_no_state(sup, sh, tmp_path):
    program = "import signal, time; signal.signal(15, lambda *_: exit(6))"
    program += "; print('up'); time.sleep(30)"
    line = f'cd a && {sys.executable} -uc "{program}"'
    run = sup.start(line, shell=True, session="s")
    run.wait(wait_s=30, until_output="up")
    stopped = run.stop().status
    assert (stopped.outcome, stopped.exit_code, stopped.signal) == ("stopped", 6, None)
    assert sh("true").cwd == str(tmp_path)


def test_a_long_command_does_not_undo_what_was_done_while_it_ran(sup, sh, tmp_path):
    sh("export X=old")
    slow = sup.start("echo up; read -t 30; export Y=2", shell=True, session="s", stdin="pipe")
    slow.wait(wait_s=30, until_output="up")
    sh("cd a; export X=new")
    slow.send("\n")
    slow.wait()
    assert sh("echo $X $Y $PWD").stdout.decode() == f"new 2 {tmp_path}/a\n"


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_any_value_is_carried_exactly_and_to_an_argv_too(sup, sh, tmp_path, locale):
    values = [bytes(range(1, 256)), b"\"$a` \\n'\\", "é日本".encode(), b"", b"a\ndeclare -x B=1"]
    for n, value in enumerate(values):
        (tmp_path / f"{n}").write_bytes(value)
    sh(
        'for n in 0 1 2 3 4; do export V$n="$(<$n)"; done; declare -ax L=(1 "2")',
        env={"LC_ALL": locale},
    )
    entries = sup.run(["env", "-0"], session="s").stdout.split(b"\0")
    assert sorted(e for e in entries if e[:1] == b"V" and e[2:3] == b"=") == [
        b"V%d=%s" % pair for pair in enumerate(values)
    ]


def test_only_differences_are_stored_and_privately(sh, home, monkeypatch):
    monkeypatch.setenv("KEPT", "inherited-secret")
    monkeypatch.setenv("DROPPED", "1")
    sh("unset DROPPED; export KEPT=other OWN=mine", env={"GIVEN": "given-secret"})
    sh("export KEPT=inherited-secret")
    [stored] = (home / "sessions").glob("*.json")
    assert "secret" not in stored.read_text()
    assert [stat.S_IMODE(os.stat(p).st_mode) for p in (stored, stored.parent)] == [0o600, 0o700]

    monkeypatch.setenv("KEPT", "changed")
    assert sh("echo $KEPT ${DROPPED-no} $OWN ${GIVEN-no}").stdout == b"changed no mine no\n"
    assert sh("echo $OWN", env={"OWN": "given"}).stdout == b"given\n"


def test_sessions_are_apart_by_name_and_workspace(sh):
    sh("export X=1")
    assert sh("echo $X", session="t").stdout == sh("echo $X", workspace="w").stdout == b"\n"


def test_cwd_moves_a_session_even_out_of_a_deleted_directory(sh, tmp_path):
    sh("true", cwd="a")
    assert sh("rmdir ../b", cwd="b").cwd == f"{tmp_path}/a/b"
    sh("mkdir gone; cd gone", cwd=tmp_path)
    (tmp_path / "gone").rmdir()
    with pytest.raises(runward.InvalidArgumentError, match=r"is gone.*absolute cwd"):
        sh("true")
    sh("true", cwd=tmp_path / "a")
    assert sh("true").cwd == f"{tmp_path}/a"


def test_a_key_still_stands_for_a_command_that_moved_its_session(sh):
    first = sh("cd a", idempotency_key="k")
    assert sh("cd a", idempotency_key="k").run_id == first.run_id


def test_the_callers_own_bash_env_is_still_read(sh, tmp_path):
    (tmp_path / "rc").write_text("greet() { echo hi; }")
    assert sh("greet; bash -c greet", env={"BASH_ENV": tmp_path / "rc"}).stdout == b"hi\nhi\n"


def test_what_cannot_be_kept_is_said(sh):
    [warning] = sh("printf -v BIG %200000s; export BIG SMALL=1").warnings
    assert "BIG" in warning
    assert sh("printenv SMALL").stdout == b"1\n"
    [warning] = sh("cd a", env={"POSIXLY_CORRECT": "1"}).warnings
    assert "has not kept" in warning


def test_a_probe_has_the_sessions_variables(sup, sh):
    sh("export X=1")
    run = sup.start(["sleep", "30"], session="s", ready_command='[ "$X" = 1 ]')
    assert run.wait(wait_s=30, until_ready=True).ready
    assert run.stop(signal=signal.SIGINT).acknowledged


def test_a_long_command_does_not_undo_a_later_move(sup, sh, tmp_path):
    slow = sup.start("cd a; export X=1; echo in; read -t 30", shell=True, session="s", stdin="pipe")
    slow.wait(until_output="in")
    sh("cd a/b; export X=2")
    slow.send("\n", wait_s=0)
    slow.wait()
    assert sh("echo $X $PWD").stdout.decode() == f"2 {tmp_path}/a/b\n"


def test_a_restart_runs_where_it_first_ran_and_moves_nothing(sup, sh, tmp_path):
    sh("cd a")
    first = sh("pwd")
    sh("cd b")
    again = sup.get(first.id).restart()
    sup.get(again.id).wait()
    assert sup.get(again.id).output() == first.stdout
    assert sh("pwd").stdout.decode() == f"{tmp_path}/a/b\n"


def test_a_cwd_moves_the_session_with_an_argv_too(sup, sh, tmp_path):
    sup.run(["true"], session="s", cwd="a")
    assert sh("pwd").stdout.decode() == f"{tmp_path}/a\n"


def test_an_env_file_can_name_the_session_s_variables(sh, tmp_path):
    (tmp_path / "file").write_text("X=file:${X}\n")
    sh("export X=session")
    assert sh("echo $X", env_file="file").stdout == b"file:session\n"


def test_of_two_that_overlap_the_later_one_wins_in_either_order(sup, sh, tmp_path):
    def begin(line):
        run = sup.start(f"{line}; echo in; read -t 30", shell=True, session="s", stdin="pipe")
        run.wait(until_output="in")
        return run

    for run in [begin("export X=1"), begin("cd a; export X=2")]:
        run.send("\n", wait_s=0)
        run.wait()
    assert sh("echo $X $PWD").stdout.decode() == f"2 {tmp_path}/a\n"
