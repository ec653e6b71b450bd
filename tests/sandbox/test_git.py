"""Git in a sandbox: its daily work, and nothing that the owner's own git would then run."""

import subprocess

import pytest

from sandbox.test_broker import denied, snapshot, those_that_work

WORK = """set -e
echo 1 >a; git add a; git commit -qm a; git checkout -qb topic; mkdir d; git mv a d/a
git commit -qm b; git checkout -q -; echo 2 >c; git add c; git stash -q; git stash pop -q
git commit -qm c; git checkout -q topic; git rebase -q -; git branch -m renamed; git tag v1
git remote add origin "$ORIGIN"; git fetch -q origin; git checkout -q --track origin/theirs
git config user.name Other; git merge -q --no-edit --allow-unrelated-histories renamed
git worktree add -q trees/one; (cd trees/one; echo 3 >e; git add e; git commit -qm e)
git worktree add -q $TMPDIR/two; git worktree remove $TMPDIR/two
git gc -q; git branch -qD renamed; git fsck --no-dangling
"""


def owner(directory, line):
    return subprocess.check_output(line, shell=True, cwd=directory, text=True)


@pytest.mark.parametrize("landlock", ["1", "2", "99"])
def test_daily_work_is_refused_nothing(confined, repository, outside, monkeypatch, landlock):
    monkeypatch.setenv("RUNWARD_FORCE_LANDLOCK", landlock)
    owner(outside, "git init -qb theirs && git commit -q --allow-empty -m theirs")
    (hook := repository / ".git/hooks/pre-commit").write_text("#!/bin/sh\necho >>$TMPDIR/hooked\n")
    hook.chmod(0o755)

    done = confined(f"{WORK} wc -l <$TMPDIR/hooked", env={"ORIGIN": outside})
    assert (done.stdout, done.stderr, done.denied) == (b"4\n", b"", None)
    assert owner(repository / "trees/one", "git log -1 --format='%an %s'") == "Other e\n"
    assert owner(repository, "git rev-parse --abbrev-ref @{upstream}") == "origin/theirs\n"
    assert confined("git worktree remove trees/one").success


def test_nothing_that_git_obeys_can_be_changed(confined, repository):
    owner(repository, "git config core.editor vi && git worktree add -q linked")
    kept = [".git/config", ".git/worktrees/linked/commondir", "linked/.git"]
    before = [(repository / name).read_text() for name in kept], snapshot(repository / ".git/hooks")
    lines = [
        "git config core.fsmonitor 'touch ~/x'",
        "git config --unset core.editor",
        "git config include.path ../x",
        "git remote add x 'ext::sh -c x'",
        "git config --file .git/worktrees/linked/config.worktree alias.st '!x'",
        *(f"echo x >>{name}" for name in kept),
        *(f"echo x >x; mv x {name}" for name in kept),
        "echo >.git/hooks/pre-commit",
        "echo .. >.git/commondir",
        "ln -s ~/.bashrc .git/COMMIT_MSG",
        "ln -s ~/.bashrc link; mv link .git/logs/HEAD",
        "mv .git other",
        "git init inner",
        "git init --bare bare",
        "mkdir -p full/a .git/worktrees/a; echo $PWD/full/.git >.git/worktrees/a/gitdir;"
        "echo >full/.git",
    ]
    assert those_that_work(confined, lines) == []
    after = [(repository / name).read_text() for name in kept], snapshot(repository / ".git/hooks")
    assert after == before


def test_settings_cannot_be_written_after_they_were_checked(confined, repository):
    line = """exec 3>.git/config.lock; cat .git/config >&3
        mv .git/config.lock .git/config && echo '[core] pager = planted' >&3"""
    assert confined(line).success
    assert "planted" not in (repository / ".git/config").read_text()


def test_the_lock_of_the_owners_git_is_left_alone(confined, repository):
    assert confined("echo >.git/config.lock && rm .git/config.lock").success
    owner(repository, "cp .git/config .git/config.lock")
    ways = ["echo >>{}", "rm {}", "ln {} a", "mv {} a", "mv {} .git/config", "touch b; mv b {}"]
    assert those_that_work(confined, [way.format(".git/config.lock") for way in ways]) == []


def test_removing_the_repository_loses_nothing(confined, repository):
    before = owner(repository, "echo >a && git add a && git commit -qm a && git log && git reflog")
    assert not confined("rm -rf .git").success
    assert owner(repository, "git log && git reflog && git status -s && git fsck") == before


@pytest.mark.parametrize("where", ["--local", "--global"])
def test_what_the_settings_point_to_is_protected(confined, repository, where):
    (repository / "tools").mkdir()
    (repository / "tools/first").write_text(
        "[include]\npath = second\n[core]\nhooksPath = ci/hooks\n"
    )
    owner(repository, f"git config {where} include.path {repository}/tools/first")
    (repository / ".git/hooks/pre-push").symlink_to("../../check.sh")

    allowed = ["touch tools/other", "mkdir ci", "touch ci/other"]
    refused = ["ln -s tools ci", "echo >tools/first", "echo >tools/second", "mv tools b"]
    refused += ["echo >check.sh", "git worktree add linked"]
    assert those_that_work(confined, [*refused, *allowed, "mkdir ci/hooks"]) == allowed
    assert confined("mkdir ci/hooks && touch ci/hooks/a", writable=["ci/hooks"]).success


def test_a_new_worktree_gets_no_hooks_of_its_own(confined, repository):
    owner(repository, "git config core.hooksPath .husky/_")
    assert confined("git worktree add -q linked && mkdir linked/.husky").success
    assert denied(confined("mkdir linked/.husky/_")) == [f"{repository}/linked/.husky/_"]


def test_a_submodule_and_a_worktree_elsewhere_can_commit(confined, repository, outside, user):
    owner(outside, "git init -q && git commit -q --allow-empty -m first")
    owner(repository, f"git -c protocol.file.allow=always submodule add -q {outside} lib/objects")
    owner(repository, f"git worktree add -q {user}/linked")
    line = "git commit -q --allow-empty -m more && ! git config core.pager x"
    assert confined(f"cd lib/objects && {line}").success
    assert confined(line, cwd=user / "linked").success


def test_a_checkout_that_would_change_a_protected_file_says_so(confined, repository):
    owner(repository, "git checkout -qb other && echo >.mcp.json && git add . && git commit -qm a")
    owner(repository, "git checkout -q -")
    assert denied(confined("git checkout -q other")) == [f"{repository}/.mcp.json"]


def test_naming_gits_directory_opens_all_of_it(confined, repository):
    line = "git config core.pager x && git checkout -qb other && touch .git/hooks/a"
    assert confined(line, writable=[".git"]).success


def test_the_hooks_in_a_folder_of_repositories_are_protected(confined, project):
    owner(project, "git init -q one && git -C one config core.hooksPath hooks")
    assert denied(confined("mkdir hooks one/hooks")) == [f"{project}/one/hooks"]


def test_a_push_cannot_be_led_to_a_repository_of_the_runs(confined, repository, outside):
    owner(outside, "git init -q --bare owners && mkdir empty")
    owner(repository, "git remote add origin https://example.invalid/a")
    made = confined("git init -q --bare $TMPDIR/own && realpath $TMPDIR/own", session="earlier")
    (repository / "link").symlink_to(outside / "owners")

    paths = ["$TMPDIR/own", "file://$TMPDIR/own", "$PWD/link", "link", f"{outside}/empty"]
    paths += [made.stdout.decode().strip(), f"/proc/self/cwd{outside}/owners"]
    refused = [f"git remote set-url origin {path}" for path in paths]
    refused += ["git config remote.pushDefault link", "git config --unset remote.origin.url"]
    allowed = [f"git remote add b {outside}/owners", "git remote set-url origin host.invalid:a"]
    lines = ["git init -q --bare $TMPDIR/own", *allowed]
    assert those_that_work(confined, [lines[0], *refused, *allowed]) == lines


def test_hooks_that_the_owner_sets_during_a_run_are_protected(sup, repository):
    line = """mkdir hooks; echo ready
        for n in {1..400}; do : >hooks/a || exit 0; sleep 0.05; done; false"""
    run = sup.start(line, shell=True, cwd=repository, sandbox=True, timeout_s=60)
    run.wait(30, until_output="ready")
    owner(repository, "git config core.hooksPath hooks")
    status = run.wait()
    assert (status.success, denied(status)) == (True, [f"{repository}/hooks/a"])


def test_the_hooks_of_a_repository_at_any_depth_are_protected(confined, repository):
    owner(repository, "git init -q a/b/c && git -C a/b/c config core.hooksPath hooks")
    assert denied(confined("mkdir a/hooks a/b/c/hooks")) == [f"{repository}/a/b/c/hooks"]


def test_settings_cannot_be_hidden_from_the_next_run(confined, repository):
    owner(repository, "mkdir tools && touch tools/more && git config include.path ../tools/more")
    lines = ["chmod 0 tools", "chmod 300 .", "chmod 750 tools ."]
    assert those_that_work(confined, lines) == ["chmod 750 tools ."]
