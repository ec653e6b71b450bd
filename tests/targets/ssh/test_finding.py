"""The allowlist, and an id or a name that finds its target."""

import contextlib
import shutil

import pytest

import runward
from runward._base.ops import run_blocking
from runward._client.routing import Client, Ref
from runward._client.runs import start_run
from runward._client.waiting import status_of
from support import eventually
from support.programs import free_port


@pytest.fixture
def two_hosts(sshd, home):
    """The targets `a` and `b`, which have a store each, and `gone`, if a test asks for it."""

    def write(*names):
        gone = {"host": f"ssh://127.0.0.1:{free_port()}"}
        tables = (
            sshd.settings(name, **(gone if name == "gone" else {"home": f"~/{name}"}))
            for name in names
        )
        (home / "config.toml").write_text("".join(tables))

    home.mkdir()
    write("a", "b")
    return write


def test_a_target_that_is_not_in_the_settings_is_denied(sup, sshd, target):
    for call in (
        lambda: sup.start(["true"], target=sshd.HOST),
        lambda: sup.start_batch([["true"]], target="TB"),
        lambda: sup.get("r-0123456789ab", target="tb "),
        lambda: sup.list(target="-oProxyCommand=true"),
    ):
        with pytest.raises(runward.DeniedError, match="Allowed: local, tb"):
            call()
    assert sshd.connections() == 0
    assert sup.list() == []


def test_a_narrowed_allowlist_denies_even_by_id(sup, sshd, two_hosts):
    run = sup.start(["true"], target="a")
    with contextlib.closing(Client(allowed_targets=["b"])) as client:
        for op in (
            start_run(client, {"argv": ["true"], "target": "a"}),
            start_run(client, {"argv": ["true"]}),
            status_of(client, Ref(run.id)),
        ):
            with pytest.raises(runward.DeniedError):
                run_blocking(op)
    assert sshd.logins() == 1


def test_a_target_taken_out_of_the_settings_is_denied_and_let_go(sup, sshd, two_hosts):
    run = sup.start(["true"], target="a")
    two_hosts("b")
    with pytest.raises(runward.DeniedError):
        run.status()
    eventually(lambda: not sshd.clients())
    two_hosts("a", "b")
    assert run.wait().success


def test_an_id_goes_straight_to_its_target(sup, sshd, two_hosts):
    batch = sup.start_batch([["echo", "there"]], target="b")
    batch.wait()
    with runward.Supervisor() as other:
        assert other.get(f"{batch.id}/0").output() == b"there\n"
    assert sshd.logins() == 2


def test_local_work_needs_no_connection(sup, sshd, two_hosts):
    run = sup.start(["true"], name="web")
    assert sup.get(run.id) == sup.get("web") == run
    assert sshd.connections() == 0


def test_an_id_from_elsewhere_is_asked_for_and_then_remembered(sup, sshd, two_hosts):
    with runward.Supervisor(sshd.user_home / "b") as there:
        run_id = there.run(["true"]).run_id
    two_hosts("gone", "a", "b")
    assert sup.get(run_id).status().target == "b"
    sup.close()
    sshd.stop()
    with pytest.raises(runward.TargetUnreachableError, match=r"^the target 'b'"):
        sup.get(run_id)


def test_a_name_means_the_newest_run_wherever_it_is(sup, home, two_hosts):
    for target in ("a", "local", "a", "b"):
        run = sup.start(["true"], name="web", target=target)
        assert sup.get("web") == run
    for target in ("b", "a"):
        run = sup.start(["true"], name="db", target=target)
    shutil.rmtree(home / "pointers")
    assert sup.get("db") == run


def test_an_account_does_not_find_anothers_work(two_hosts):
    with contextlib.closing(Client()) as owner:
        alice, bob = owner.for_account("alice"), owner.for_account("bob")
        run = run_blocking(start_run(alice, {"argv": ["true"], "name": "web", "target": "a"}))
        for client in (alice, owner):
            assert run_blocking(status_of(client, Ref(run.id))).account == "alice"
        for ref in (Ref(run.id), Ref(run.id, "a"), Ref("web")):
            with pytest.raises(runward.NotFoundError):
                run_blocking(status_of(bob, ref))


def test_one_wait_spans_targets(sup, two_hosts):
    runs = [sup.start(["true"], target=target).id for target in ("b", "local", "a")]
    assert [(each.target, each.success) for each in sup.wait(runs)] == [
        ("b", True),
        ("local", True),
        ("a", True),
    ]
