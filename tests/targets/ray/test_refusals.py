"""Mistakes and impossibilities, none of which gets as far as Ray."""

import contextlib
import json
import os
import shlex
import sys

import pytest

import runward
from runward._client.routing import Client, Ref


def allow(home, **settings):
    settings = {"kind": "ray", "address": "127.0.0.1:9", "python": "/bin/false", **settings}
    home.mkdir()
    lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items() if value is not None]
    (home / "config.toml").write_text("\n".join(["[targets.c]", *lines]))


@pytest.mark.parametrize(
    "impossible",
    [
        lambda sup: sup.start(["true"], target="c"),
        lambda sup: sup.start_batch([["true"]], target="c", lifetime="owner"),
        lambda sup: sup.start_batch([{"argv": ["true"], "lifetime": "owner"}], target="c"),
        lambda sup: sup.start_batch([["true"]], target="c", leftovers="keep"),
        lambda sup: sup.start_batch([{"argv": ["true"], "leftovers": "keep"}], target="c"),
        lambda sup: sup.start_batch([["true"]], target="c", owner_pid=1),
        lambda sup: sup.start_batch([["true"]], target="c", min_free_mb=1),
        lambda sup: sup.set_max_running(2, target="c"),
    ],
)
def test_what_it_cannot_do_is_unsupported(sup, home, impossible):
    allow(home)
    with pytest.raises(runward.UnsupportedError):
        impossible(sup)


def test_forgetting_is_refused_before_any_task_is_given(home):
    allow(home)
    with contextlib.closing(Client()) as client:
        batch = runward.Batch(client, Ref("b-0123456789ab", "c"))
        with pytest.raises(runward.UnsupportedError, match="has no forget"):
            next(batch.as_completed(forget=True))


def test_looking_for_a_run_needs_no_cluster(sup, home):
    allow(home)
    assert (sup.list(target="c"), sup.max_running(target="c")) == ([], None)
    for reference in ("r-0123456789ab", "web"):
        with pytest.raises(runward.NotFoundError):
            sup.get(reference)


@pytest.mark.parametrize(
    "address", [None, "", "local", "head", ":6379", "head:0", "head:x", "ray://head:10001", 6379]
)
def test_an_address_must_name_a_running_cluster(sup, home, address):
    allow(home, address=address)
    with pytest.raises(runward.InvalidArgumentError, match=r"config.toml, line \d.*address"):
        sup.start_batch([["true"]], target="c")


@pytest.mark.parametrize("python", ["/bin/false", "/bin/true", "/no/such/python"])
def test_an_interpreter_that_cannot_run_the_driver_is_named(sup, home, python):
    allow(home, python=python)
    with pytest.raises(runward.TargetUnreachableError, match=python):
        sup.start_batch([["true"]], target="c")


def test_without_ray_it_says_what_to_install(sup, home, tmp_path):
    (tmp_path / "only").mkdir()
    (tmp_path / "only/runward").symlink_to(os.path.dirname(runward.__file__))
    bare = tmp_path / "python"
    command = shlex.join(["env", f"PYTHONPATH={tmp_path / 'only'}", sys.executable, "-S"])
    bare.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    bare.chmod(0o700)
    allow(home, python=str(bare))
    with pytest.raises(runward.UnsupportedError, match=r"runward\[ray\]"):
        sup.start_batch([["true"]], target="c")
