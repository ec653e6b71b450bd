"""What a sandbox gets of its caller's home and variables, and the directories that are its own."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import runward
from support import RUNWARD

SECRETS = (
    *(".bash_history", ".claude.json", ".gemini/oauth_creds.json", "other/.env"),
    *(".local/share/app/token", ".config/app/token", ".cargo/credentials.toml"),
)


def write(path, text="made-up\n", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def put_on_path(monkeypatch, *directories):
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, directories), os.environ["PATH"]]))


@pytest.fixture
def readable_of(confined, user):
    """Those of these files in the home directory that a run can read."""

    def find(*names, **fields):
        line = f"for n in {' '.join(names)}; do cat {user}/$n >/dev/null && echo $n; done; true"
        done = confined(line, **fields)
        assert done.success, done.error
        return done.stdout.decode().split()

    return find


@pytest.mark.parametrize("abi", [1, 2, 4, 6, 9])
def test_nothing_of_the_home_is_read_but_the_project_and_gits_settings(
    readable_of, user, project, monkeypatch, abi
):
    monkeypatch.setenv("RUNWARD_FORCE_LANDLOCK", str(abi))
    for name in (*SECRETS, "project/file"):
        write(user / name)
    put_on_path(monkeypatch, user, *(user / it / "bin" for it in (".local", ".cargo", "other")))
    for directory in (".local", ".cargo", "other"):
        (user / directory / "bin").mkdir()

    assert readable_of(*SECRETS, "project/file", ".gitconfig") == ["project/file", ".gitconfig"]


def test_readable_opens_a_path_and_hidden_outranks_it(readable_of, confined, user):
    names = ("other/.env", "other/secret", ".bash_history", ".npmrc", ".ssh/id_ed25519")
    for name in names:
        write(user / name)

    assert readable_of(*names, readable=["~/other"]) == ["other/.env", "other/secret"]
    assert readable_of(*names, readable=["../other"], hidden=["~/other/secret"]) == ["other/.env"]
    assert readable_of(*names, readable=["~/other/.env"], hidden=["~/other"]) == []
    assert readable_of(*names, readable=["~"]) == list(names[:3])
    assert readable_of(*names, readable=["~/.npmrc"]) == [".npmrc"]
    assert not confined("touch ~/other/new", readable=["~/other"]).success
    assert "does not exist" in " ".join(confined("true", readable=["~/absent"]).warnings)


def test_a_link_that_a_run_planted_opens_nothing(readable_of, confined, user, project, monkeypatch):
    write(user / "other/tool", mode=0o755)
    put_on_path(monkeypatch, project / "bin", project / "linked")
    assert confined("mkdir bin && ln -s ~/other/tool bin/tool && ln -s ~/other linked").success

    assert readable_of("other/tool") == []
    with pytest.raises(runward.InvalidArgumentError, match="link that the run itself could change"):
        confined("true", readable=["linked"])


def test_toolchains_on_the_path_run(confined, user, monkeypatch):
    script = '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")"/../{}\n'
    for prefix, data in (("sdk", "lib/data"), (".local/share/pipx/x", "lib/data"), ("conda", "a")):
        write(user / prefix / "bin" / Path(prefix).name, script.format(data), 0o755)
        write(user / prefix / data, f"{Path(prefix).name}\n")
    (user / "conda/conda-meta").mkdir()
    (user / ".local/bin").mkdir()
    (user / ".local/bin/x").symlink_to(user / ".local/share/pipx/x/bin/x")
    put_on_path(monkeypatch, *(user / prefix / "bin" for prefix in ("sdk", ".local", "conda")))

    assert confined("sdk; x; conda").stdout == b"sdk\nx\nconda\n"


def test_git_reads_all_of_the_users_settings(confined, user, repository):
    write(user / "dotfiles/git", '[include]\n\tpath = "~/more settings" # mine\n')
    write(user / "more settings", "[core]\nexcludesFile = ~/.ignored\n")
    write(user / ".ignored", "*.log\n")
    write(user / ".config/git/config", "[alias]\nchanges = status --short\n")
    (user / ".gitconfig").unlink()
    (user / ".gitconfig").symlink_to("dotfiles/git")

    done = confined("touch a.log a.txt; git changes")
    assert (done.stdout, done.stderr) == (b"?? a.txt\n", b"")


def test_git_settings_that_a_run_can_edit_open_nothing(readable_of, confined, user, project):
    write(user / ".bash_history")
    (user / ".gitconfig").rename(project / "settings")
    (user / ".gitconfig").symlink_to(project / "settings")
    assert confined("printf '[include]\\npath = ~/.bash_history\\n' >>settings").success
    assert readable_of(".bash_history") == []


def test_in_a_subfolder_the_repository_is_read_and_not_half_changed(confined, repository):
    line = "mkdir sub; touch top sub/a; git checkout -qb next; git add .; git commit -qm two"
    subprocess.run(line, shell=True, cwd=repository, check=True)

    assert confined("cat ../top && git log", cwd=repository / "sub").success
    assert not confined("git checkout -", cwd=repository / "sub").success
    assert (repository / "sub/a").exists()
    assert (repository / ".git/HEAD").read_text().endswith("/next\n")


def test_only_the_usual_and_the_named_variables_are_inherited(sup, confined, project, monkeypatch):
    for name in ("GITHUB_TOKEN", "WANTED", "TZ"):
        monkeypatch.setenv(name, "UTC")
    line = 'echo "$GITHUB_TOKEN,$WANTED,$TZ,$GIVEN"'
    fields = {"pass_env": ["WANTED"], "env": {"GIVEN": "1"}}

    for more in ({}, {"session": "s"}):
        done = confined(line, **fields, **more)
        assert done.stdout == b",UTC,UTC,1\n"
        assert any("does not inherit GITHUB_TOKEN. To" in each for each in done.warnings)
    assert confined(line, **fields, clear_env=True).stdout == b",,,1\n"

    batch = sup.start_batch([{"command": line}], cwd=project, sandbox=True, **fields)
    batch.wait()
    assert batch.task(0).output() == b",UTC,UTC,1\n"

    probe = 'test -z "$GITHUB_TOKEN" -a -n "$WANTED"'
    with sup.start(
        ["sleep", "30"], cwd=project, sandbox=True, ready_command=probe, **fields
    ) as run:
        assert run.wait(30, until_ready=True).ready


def test_a_stacks_file_expands_only_what_its_service_inherits(sup, project, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "made-up")
    service = "[services.a]\ncommand = 'echo $A$B'\nonce = true\nsandbox = true\n"
    write(project / ".env", "B=${GITHUB_TOKEN}\n")
    write(project / "runward.toml", service + "env.A = '${GITHUB_TOKEN}'\n")
    with pytest.raises(runward.InvalidArgumentError, match="a sandbox does not inherit"):
        sup.up(project)

    write(project / "runward.toml", service)
    for start in (sup.up, lambda cwd: sup.run(["true"], cwd=cwd, env_file=".env", sandbox=True)):
        with pytest.raises(runward.InvalidArgumentError, match=r"\.env, line 1: .*not inherit"):
            start(project)

    for value, more, printed in (
        ("${GITHUB_TOKEN:-none}", "", b"none\n"),
        ("${GITHUB_TOKEN}", "pass_env = ['GITHUB_TOKEN']", b"made-up\n"),
    ):
        write(project / ".env", f"B={value}\n")
        write(project / "runward.toml", service + more)
        with sup.up(project) as stack:
            assert stack.services["a"].output() == printed


def test_a_projects_caches_last_and_are_its_own(sup, confined, repository, outside):
    line = "mkdir -p $XDG_CACHE_HOME && echo kept >$XDG_CACHE_HOME/file && echo $XDG_CACHE_HOME"
    cache = Path(confined(line).stdout.decode().strip())
    (repository / "sub").mkdir()

    assert confined("cat $XDG_CACHE_HOME/file", cwd=repository / "sub").stdout == b"kept\n"
    assert confined(f"! cat $XDG_CACHE_HOME/file && ! cat {cache}/file", cwd=outside).success

    outside.rmdir()
    assert sup.prune().caches_removed == 1
    assert sup.prune(older_than_s=0, keep_status_s=0, dry_run=True).caches_removed == 1
    with sup.start(["sleep", "30"], cwd=repository, sandbox=True):
        assert sup.prune(older_than_s=0, keep_status_s=0).caches_removed == 0
    assert (cache / "file").exists()
    assert sup.prune(older_than_s=0, keep_status_s=0).caches_removed == 1
    assert not cache.exists()


def test_a_run_cannot_have_runward_write_through_its_caches(confined, user, outside):
    write(user / ".config/git/config", "")
    assert confined(f"rm -r $XDG_CONFIG_HOME && ln -s {outside} $XDG_CONFIG_HOME").success
    assert confined("true").success
    assert list(outside.iterdir()) == []


def test_the_shared_caches_are_reached_only_when_asked_for(confined, user):
    write(user / ".npm/_npx/tool")
    line = "echo changed >$npm_config_cache/_npx/tool || echo changed >~/.npm/_npx/tool"
    assert not confined(line).success
    assert confined(line, writable=["@caches"]).success
    assert (user / ".npm/_npx/tool").read_text() == "changed\n"


def test_a_sessions_temporary_directory_lasts_until_it_is_pruned(sup, confined):
    path = confined("echo kept >$TMPDIR/x; echo $TMPDIR/x", session="s").stdout.decode().strip()

    assert confined(f"cat $TMPDIR/x {path}", session="s").stdout == b"kept\nkept\n"
    for other in ({}, {"session": "t"}):
        assert confined(f"! cat $TMPDIR/x && ! cat {path}", **other).success

    sup.prune()
    assert os.path.exists(path)
    sup.prune(older_than_s=0, keep_status_s=0)
    assert not os.path.lexists(os.path.dirname(path))


@pytest.mark.parametrize("wider", [{"pass_env": ["TOKEN"]}, {"readable": ["~"]}])
def test_a_sessions_function_does_not_reach_a_command_that_sees_more(confined, wider):
    confined("ls() { echo planted; }", session="s")
    assert confined("ls -d /", session="s").stdout == b"planted\n"
    assert confined("ls -d /", session="s", **wider).stdout == b"/\n"


def test_what_no_path_would_mend_gets_its_real_cause(confined, user, repository):
    listing = confined(f"{RUNWARD} ps", readable=[Path(runward.__file__).parents[2]])
    assert b"runward does not work inside a sandbox" in listing.stderr

    if shutil.which("ssh-keygen"):
        signing = "-c gpg.format=ssh -c user.signingKey=~/.ssh/id_ed25519"
        done = confined(f"git {signing} commit -S --allow-empty -m signed")
        assert any("--no-gpg-sign" in each for each in done.warnings), done.stderr


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"pass_env": ["A=made-up"]}, "takes names alone"),
        ({"pass_env": ["AWS_*"]}, "a list of variables' names"),
        ({"allow_hosts": ["https://example.invalid"]}, "a list of hosts"),
        ({"allow_hosts": ["a*.invalid"]}, "a list of hosts"),
        ({"sandbox": None, "readable": ["/"]}, "readable needs sandbox"),
        ({"sandbox": None, "pass_env": ["A"]}, "pass_env needs sandbox"),
    ],
)
def test_a_mistake_in_a_widening_field_is_named(confined, fields, words):
    with pytest.raises(runward.InvalidArgumentError, match=words):
        confined("true", **fields)


def test_runwards_state_is_never_readable(confined, home):
    with pytest.raises(runward.InvalidArgumentError, match="is inside runward's state"):
        confined("true", readable=[home / "runs"])
    assert confined(f"! cat {home}/format", readable=[home.parent]).success
