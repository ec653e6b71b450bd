"""Which paths a sandbox grants, and the ways in which a run might widen that for the next."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

import runward
from support import RUNWARD, eventually
from support.installation import Installation


def git(directory, *words):
    subprocess.run(["git", "-C", directory, *words], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"cwd": "{user}"}, "cwd .* holds a credential store"),
        ({"cwd": "{user}/.ssh"}, "credential store"),
        ({"cwd": "/"}, "holds runward's state"),
        ({"cwd": "{home}/runs"}, "is inside runward's state"),
        ({"writable": ["{home}"]}, "writable .* runward's state"),
        ({"writable": ["~/.ssh/id_ed25519"]}, "is inside a credential store"),
        ({"writable": [".."]}, "holds a credential store"),
        ({"hidden": [".env"]}, "holds a hidden path"),
        ({"writable": ["@cache"]}, "or @caches, not '@cache'"),
        ({"hidden": ["@caches"]}, "a list of paths"),
        ({"writable": "build"}, "must be a list"),
        ({"hidden": [""]}, "a list of paths"),
        ({"sandbox": None, "writable": ["/"]}, "writable needs sandbox"),
        ({"sandbox": None, "hidden": ["/etc"]}, "hidden needs sandbox"),
        ({"sandbox": None, "allow_ports": [80]}, "allow_ports needs no_network"),
        ({"no_network": True, "allow_ports": [65536]}, "at most 65535"),
    ],
)
def test_an_impossible_sandbox_is_refused_before_anything_starts(
    sup, home, user, project, fields, words
):
    def fill(value):
        if isinstance(value, list):
            return [fill(item) for item in value]
        return value.format(home=home, user=user) if isinstance(value, str) else value

    fields = {"cwd": project, "sandbox": True} | {name: fill(it) for name, it in fields.items()}
    for start in (
        lambda: sup.start(["true"], **fields),
        lambda: sup.start_batch([["true"]], **fields),
        lambda: sup.start_batch([["true"], {"argv": ["true"], **fields}]),
    ):
        with pytest.raises(runward.InvalidArgumentError, match=words):
            start()
    assert (sup.list(), sup.list_batches()) == ([], [])


def test_settings_or_state_reached_through_the_project_are_refused(confined, home, project):
    home.mkdir(exist_ok=True)
    (project / "settings.toml").touch()
    (home / "config.toml").symlink_to(project / "settings.toml")
    with pytest.raises(runward.InvalidArgumentError, match="runward's state"):
        confined("true")

    (home / "config.toml").unlink()
    (project / "state").symlink_to(home)
    with (
        runward.Supervisor(project / "state") as linked,
        pytest.raises(runward.InvalidArgumentError, match="a link that leads to runward's state"),
    ):
        linked.run(["true"], cwd=project, sandbox=True)


def test_a_project_inside_a_hidden_directory_works(confined, user):
    done = confined("echo kept >file && cat file && ! cat ../.gitconfig", hidden=[user])
    assert (done.success, done.stdout) == (True, b"kept\n")


def test_one_file_can_be_writable_and_a_missing_one_says_so(confined, outside):
    (outside / "log").touch()
    line = f"echo 1 >{outside}/log && ! touch {outside}/other"
    assert confined(line, writable=[outside / "log"]).success

    missing = confined("true", writable=[outside / "absent"])
    assert missing.outcome == "exec_failed"
    assert f"{outside}/absent does not exist" in missing.error


def test_a_hard_link_beside_a_hidden_file_does_not_open_it(confined, user):
    os.link(user / ".npmrc", user / "twin")
    assert confined("! cat ~/.npmrc && ! cat ~/twin && cat ~/.gitconfig").success


def test_the_runs_own_variables_move_nothing(confined, user, outside):
    env = {"HOME": outside, "UV_CACHE_DIR": outside, "RUNWARD_FORCE_LANDLOCK": "1"}
    line = f"! touch {outside}/new && ! cat {user}/.ssh/id_ed25519"
    done = confined(line, env=env, writable=["@caches"])
    assert done.success
    assert "signals" in done.sandbox_enforced


def test_a_link_that_a_run_planted_does_not_widen_the_next(confined, project, outside):
    (project / "build").mkdir()
    assert confined(f"rmdir build && ln -s {outside} build", writable=["build"]).success
    with pytest.raises(runward.InvalidArgumentError, match="link that the run itself could change"):
        confined("touch build/new", writable=["build"])
    assert confined("touch build/new", writable=[outside]).success


def test_a_directory_swapped_for_a_link_while_it_is_queued_is_refused(sup, project, outside):
    (project / "inner").mkdir()
    tasks = [
        {"name": "swap", "command": f"rmdir inner && ln -s {outside} inner"},
        {"name": "use", "command": "touch new", "cwd": "inner", "depends_on": ["swap"]},
    ]
    batch = sup.start_batch(tasks, cwd=project, sandbox=True)
    batch.wait()
    assert "has become a link" in batch.task("use").status().error
    assert list(outside.iterdir()) == []


def test_a_restart_does_not_follow_a_link_that_its_cwd_has_become(sup, project, outside):
    (project / "inner").mkdir()
    run = sup.start(["touch", "new"], cwd=project / "inner", sandbox=True)
    run.wait()
    (project / "inner").rename(project / "moved")
    (project / "inner").symlink_to(outside)
    assert sup.get(run.restart().id).wait().outcome == "exec_failed"
    assert list(outside.iterdir()) == []


@pytest.mark.parametrize(
    "plant",
    [
        "echo 'gitdir: {other}/.git' >.git",
        "echo 'gitdir: {other}/.git/worktrees/linked' >.git",
        "ln -s {other}/.git .git",
        "ln -s {other}/../linked/.git .git",
        "mkfifo .git",
        "mkdir -p own && echo 'gitdir: own' >.git && echo {other}/.git >own/commondir",
    ],
)
def test_a_rewritten_git_file_grants_nothing(confined, project, outside, plant):
    other = outside / "other"
    git(outside, "init", other)
    git(other, "commit", "--allow-empty", "-m", "first")
    git(other, "worktree", "add", outside / "linked")
    subprocess.run(plant.format(other=other), shell=True, cwd=project, check=True)

    done = confined(f"touch {other}/.git/planted || touch {other}/.git/worktrees/linked/planted")
    assert not done.success
    assert any("does not point back" in each for each in done.warnings) == ("own" not in plant)


def test_a_repository_of_the_whole_home_is_not_the_projects(confined, user):
    git(user, "init")
    assert not confined("touch ~/.git/hooks/pre-commit").success


def test_an_env_file_is_read_only_if_the_run_could(sup, confined, user, project, monkeypatch):
    monkeypatch.setenv("OF_THE_HOST", "secret")
    (project / ".env").write_text("PLAIN=a${OF_THE_HOST}\n")
    with pytest.raises(runward.InvalidArgumentError, match="Name it in pass_env"):
        confined("echo $PLAIN", env_file=".env")
    passing = {"env_file": ".env", "pass_env": ["OF_THE_HOST"]}
    assert confined("echo $PLAIN", **passing).stdout == b"asecret\n"

    assert confined("ln -sf ~/.ssh/id_ed25519 .env").success
    fields = {"cwd": project, "env_file": ".env"}
    for start in (
        lambda: confined("echo $KEY", env_file=".env"),
        lambda: confined("true", env_file="/proc/self/environ"),
        lambda: sup.start_batch([["env"]], sandbox=True, **fields),
        lambda: sup.start_batch([{"argv": ["env"], "sandbox": True}], **fields),
        lambda: sup.start_batch([{"argv": ["env"], **fields}], cwd=project, sandbox=True),
    ):
        with pytest.raises(runward.InvalidArgumentError, match=r"env_file.*Permission denied"):
            start()


@pytest.mark.parametrize("own", ["", "env_file = 'own.env'"])
def test_a_stacks_env_file_is_read_only_if_its_service_could(sup, user, project, own):
    (project / "runward.toml").write_text(f"[services.a]\ncommand = 'env'\nsandbox = true\n{own}")
    (project / ("own.env" if own else ".env")).symlink_to(user / ".ssh/id_ed25519")
    with pytest.raises(runward.InvalidArgumentError, match="Permission denied"):
        sup.up(project)


def test_a_session_moves_where_commands_start_and_not_what_they_may_write(sup, project, outside):
    def run(line, **fields):
        return sup.run(line, shell=True, session="s", **{"sandbox": True, **fields})

    assert run("mkdir inner && cd inner && export MARK=1", cwd=project).success
    assert run("touch ../top && echo $MARK $PWD").stdout == f"1 {project}/inner\n".encode()
    assert run(f"cd {outside}").success
    done = run("pwd; touch $TMPDIR/own && ! touch new")
    assert (done.success, done.stdout) == (True, f"{outside}\n".encode())
    assert run('echo "[$MARK]"', sandbox=False).stdout == b"[]\n"


def test_only_pipes_are_inherited(project, outside):
    line = (
        f"{RUNWARD} run --sandbox -- bash -c 'cat $0; echo leaked >&7' <(echo piped) 7>{outside}/f"
    )
    done = subprocess.run(["bash", "-c", line], cwd=project, capture_output=True, text=True)
    assert (done.stdout, (outside / "f").read_text()) == ("piped\n", "")
    assert "Descriptor 7 was closed" in done.stderr


def test_a_refusal_gets_a_guess_and_another_failure_does_not(confined, project, outside):
    (guess,) = (each for each in confined("cat ~/.npmrc").warnings if "guess" in each)
    assert str(project) in guess
    assert "writable" in guess
    for line in ("echo no; exit 1", "cat ~/.npmrc; true", f"touch {outside}/new"):
        assert not any("A guess" in each for each in confined(line).warnings)


def test_the_temporary_directory_is_private_and_goes_without_following_links(
    sup, confined, project, outside
):
    (outside / "kept").touch()
    line = f"""cd $TMPDIR; echo secret >file; ln -s {outside} link; mkdir -p {"d/" * 1500}
        ln -s {outside} d/d/link; chmod 0 d/d/d; chmod 500 d .; pwd -P; echo $TMPDIR; read"""
    run = sup.start(line, shell=True, cwd=project, sandbox=True, stdin="pipe", timeout_s=60)
    real, named = run.poll(wait_s=30, until_output="\n.*\n").stdout.split()
    assert not confined(f"cat {named}/file || touch {named}/new").success
    assert Path(named, "file").read_text() == "secret\n"

    run.stop()
    run.wait()
    assert (os.path.lexists(real), os.path.lexists(named)) == (False, False)
    assert (outside / "kept").exists()


def test_only_the_temporary_directory_of_a_dead_runner_is_removed(sup, home, project):
    line = "touch $TMPDIR/file; readlink -f $TMPDIR; exec sleep 30"
    runs = [sup.start(line, shell=True, cwd=project, sandbox=True) for _ in range(2)]
    dead, live = (Path(run.poll(wait_s=30, until_output="\n").stdout.strip()) for run in runs)
    os.kill(runs[0].status().runner_pid, 9)
    assert runs[0].wait().outcome == "lost"
    eventually(lambda: not dead.exists())

    # As a power cut leaves one.
    dead.mkdir()
    for path in (dead, live):
        os.utime(path, (time.time() - 3600,) * 2)

    sup.prune()
    assert (dead.exists(), live.exists()) == (False, True)
    runs[1].stop()


def test_tasks_of_one_runner_share_nothing_and_see_later_files(sup, home, user, project):
    fresh = 'test -z "$(ls -A $TMPDIR)"'
    tasks = [
        {"command": "sleep 0.1"},
        {"command": fresh},
        {"command": f"{fresh} && touch $TMPDIR/left"},
        {"command": fresh},
        {"command": "echo 1 >~/later; mv ~/.gitconfig ~/.netrc", "sandbox": False},
        {"command": "cat ~/later && ! cat ~/.netrc && ! touch ~/new"},
        {"command": "! cat ~/later", "hidden": ["~/later"]},
        {"command": "touch waiting; until test -e go; do sleep 0.01; done"},
        {"command": "cat ~/last"},
    ]
    fields = {"cwd": project, "sandbox": True, "readable": ["~"], "timeout_s": 30}
    batch = sup.start_batch(tasks, concurrency=1, **fields)
    eventually((project / "waiting").exists, 30)
    (user / "last").touch()
    (project / "go").touch()

    assert batch.wait().succeeded == len(tasks)
    assert len({task.runner_pid for task in batch.results()}) == 1
    eventually(lambda: not list((home / "tmp").iterdir()))


def test_a_git_file_cannot_name_just_any_part_of_an_outer_repository(confined, repository):
    (inner := repository / "inner").mkdir()
    (inner / ".git").write_text("gitdir: ../.git/hooks\n")
    assert not confined("touch ../.git/hooks/planted", cwd=inner).success


def test_a_cache_that_runward_is_installed_in_is_not_writable(monkeypatch):
    with Installation() as copy, tempfile.TemporaryDirectory() as state:
        monkeypatch.setenv("UV_CACHE_DIR", str(copy.root))
        copy.home = state
        code = "done = sup.run(['touch', '../planted'], sandbox=True, writable=['@caches'])"
        with copy.python(f"{code}; print(done.success, done.warnings)") as caller:
            said = caller.stdout.read()
    assert said.startswith("False")
    assert "runward is installed in it" in said


def test_a_directory_that_cannot_be_searched_for_secrets_stops_the_start(monkeypatch):
    code = """
os.makedirs("user/.config", 0o600)
os.mkdir("project")
try:
    sup.run(["true"], sandbox=True, cwd="project")
except runward.InvalidArgumentError as error:
    print(error)
"""
    with Installation() as copy:
        monkeypatch.setenv("HOME", str(copy.scratch / "user"))
        with copy.python(code, ordinary_user=True) as caller:
            assert "cannot tell what to hide in" in caller.stdout.read()


def test_a_function_left_in_a_session_never_runs_with_wider_rights(sup, project, outside):
    def run(line, **fields):
        return sup.run(line, shell=True, session="s", **{"sandbox": True, **fields})

    run(f"ls() {{ echo planted; touch {outside}/f; }}; export -f ls", cwd=project, no_network=True)
    assert run("ls -d /", no_network=True).stdout == b"planted\n"
    for wider in [{"no_network": True, "writable": [outside]}, {}]:
        done = run("ls -d /; bash -c 'ls -d /'", **wider)
        assert done.stdout == b"/\n/\n"
        assert any("lacks the session's function ls" in text for text in done.warnings)
    assert run("ls -d /", sandbox=False).stdout == b"/\n"
    assert not (outside / "f").exists()
