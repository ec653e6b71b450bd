"""Git trusts its own data. A run must not be able to leave any that steers the owner's git."""

import os

import pytest

from sandbox.test_broker import denied, those_that_work
from sandbox.test_git import owner

#: Makes `$TMPDIR/index`, with a submodule whose path has been edited as git itself would refuse.
FORGE = """export GIT_INDEX_FILE=$TMPDIR/index; rm -f $GIT_INDEX_FILE
git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),xxxx/own
sed -i 's#xxxx/#{}#' $GIT_INDEX_FILE"""


@pytest.mark.parametrize("beginning", ["./../", "/tmp/", ".git/"])
def test_the_index_cannot_name_a_path_outside_the_worktree(confined, repository, beginning):
    before = owner(repository, "touch a && git add a && git worktree add -q b && git ls-files")
    ways = [
        "cp $TMPDIR/index .git/index",
        "cp $TMPDIR/index .git/index.lock && mv .git/index.lock .git/index",
        "cp $TMPDIR/index copy && mv copy .git/worktrees/b/index",
        "cp $TMPDIR/index copy && mv copy .git/sharedindex.0a",
        "ln .git/index link && cp $TMPDIR/index link",
    ]
    assert confined(FORGE.format(beginning), session="s").success
    assert those_that_work(confined, ways, session="s") == []
    assert owner(repository, "git ls-files") == before

    assert confined(FORGE.format("good/"), session="s").success
    assert confined("mv $TMPDIR/index .git/index", session="s").success
    assert owner(repository, "git ls-files") == "good/own\n"


def test_the_index_keeps_its_time_and_cannot_be_written_after_the_check(confined, repository):
    before = owner(repository, "touch a && git add a && git ls-files")
    line = """exec 3>.git/index.lock; cat .git/index >&3; touch -d @1000 .git/index.lock
        mv .git/index.lock .git/index && echo planted >&3"""
    assert confined(line).success
    assert b"planted" not in (repository / ".git/index").read_bytes()
    assert (repository / ".git/index").stat().st_mtime == 1000
    assert owner(repository, "git ls-files") == before


@pytest.mark.parametrize("name", ["index.lock", "MERGE_RR.lock"])
def test_the_owners_lock_is_left_alone(confined, repository, name):
    (lock := repository / ".git" / name).write_text("the owner's")
    ways = ["echo >>{}", "rm {}", "ln {} a", "mv {} a", "touch .git/b.lock; mv .git/b.lock {}"]
    assert those_that_work(confined, [way.format(lock) for way in ways]) == []
    assert lock.read_text() == "the owner's"


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("", []),
        ("", ["index.version 4", "index.threads 3"]),
        ("", ["index.version 4", "core.splitIndex true", "core.untrackedCache true"]),
        ("--object-format=sha256", ["index.threads 3"]),
    ],
    ids=["usual", "compressed", "split", "sha256"],
)
def test_each_form_of_index_is_accepted(confined, project, options, settings):
    owner(project, " && ".join([f"git init -q {options}", *(f"git config {s}" for s in settings)]))
    (hook := project / ".git/hooks/pre-commit").write_text("#!/bin/sh\necho >>b/1; git add b/1\n")
    hook.chmod(0o755)
    line = f"""set -e; mkdir a b; touch a/{{1..9}} a/{"n" * 200} b/1 later; git add a b
        git commit -qm first; git add -N later; echo >a/1; git commit -qam second
        echo 2 >a/1; git commit -qm third a/1; git reset -q; git worktree add -q $TMPDIR/linked
        git status -s; git sparse-checkout set --sparse-index b; git status -s; ls; wc -l <b/1"""
    done = confined(line)
    assert (done.stdout, done.stderr, done.denied) == (b"b\nlater\n3\n", b"", None)
    owner(project, "git fsck")


def test_no_other_repository_can_be_named_as_a_store_of_objects(confined, repository):
    lines = [
        "echo $TMPDIR/objects >.git/objects/info/alternates",
        "mkdir .git/objects/a; echo >.git/objects/a/alternates; mv -T .git/objects/{a,info}",
        "mv .git/objects/info .git/objects/b",
        "mv .git/objects .git/logs/objects",
    ]
    assert those_that_work(confined, lines) == []
    assert os.listdir(repository / ".git/objects/info") == []


def test_the_owners_commit_copies_no_secret_as_a_resolution(confined, repository, user):
    line = f"""id={"1" * 40}; mkdir -p .git/rr-cache/$id; echo >.git/rr-cache/$id/preimage
        printf "$id\\t{user}/.npmrc\\0" >list; cp list .git/MERGE_RR
        cp list .git/MERGE_RR.lock; mv .git/MERGE_RR.lock .git/MERGE_RR"""
    assert denied(confined(line)) == [f"{repository}/.git/MERGE_RR"]
    owner(repository, "git commit -q --allow-empty -m second")
    assert os.listdir(repository / ".git/rr-cache" / ("1" * 40)) == ["preimage"]


def test_a_conflict_can_be_resolved_with_rerere_on(confined, repository):
    owner(repository, "git config rerere.enabled true")
    line = """set -e; git branch other; echo 1 >a; git add a; git commit -qm one
        git checkout -q other; echo 2 >a; git add a; git commit -qm two
        git merge - || echo 3 >a; git commit -qam merged"""
    done = confined(line)
    assert (done.success, denied(done)) == (True, [f"{repository}/.git/MERGE_RR"])
