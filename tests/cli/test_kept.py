"""What the command line shows of kept leftovers, and how it ends them."""

import signal

from support import eventually
from support.trees import await_sleepers, gated, survivors

#: It ends a moment after TERM, so a command that did not wait would be seen to return early.
SLOW_TO_END = "(trap 'sleep .5; exit' TERM; sleep 40 & wait) &"


def test_a_batch_prints_late_output_and_says_where_the_rest_is(cli, sup, tmp_path):
    lines = [
        f"({gated(tmp_path / 'go')}; echo late) & echo early",
        "sleep 40 &",
        gated(tmp_path / "end"),
    ]
    (tmp_path / "jobs.txt").write_text("\n".join(lines))
    process = cli.begin("batch", "-j1", "--linger", "0", "jobs.txt")
    eventually(lambda: len(sup.list("unfinished")) == 2)
    daemon, late = sup.list("unfinished")
    (tmp_path / "go").touch()
    sup.get(late.id).wait()
    (tmp_path / "end").touch()

    printed, said = process.communicate(timeout=30)
    batch_id = daemon.leftovers_of.partition("/")[0]
    assert (process.returncode, printed) == (0, b"early\nlate\n")
    assert f"runward logs -f {daemon.id}".encode() in said and late.id.encode() not in said
    assert f"runward stop {batch_id}".encode() in said
    cli("stop", batch_id)


def test_logs_says_where_later_output_is(cli, sup):
    with sup.start("echo early; sleep 40 &", shell=True) as run:
        kept = run.wait().leftovers_run_id
        done = cli("logs", run.id)
    assert done.stdout == "early\n" and f"runward logs -f {kept}" in done.stderr


def test_stop_returns_once_what_was_kept_has_gone(cli, sup):
    run, batch = sup.start(SLOW_TO_END, shell=True), sup.start_batch([{"command": SLOW_TO_END}])
    kept = [sup.get(each.wait().leftovers_run_id) for each in (run, batch.task(0))]
    for work, leftovers in zip((run, batch), kept, strict=True):
        tree = await_sleepers(leftovers, 1)
        done = cli("stop", "--grace-s", "30", work.id)
        assert survivors(tree) == [] and "goes on" not in done.stderr
        assert "what it left running has been stopped" in done.stdout


def test_ctrl_c_ends_what_a_batch_has_kept(cli, sup, tmp_path):
    (tmp_path / "jobs.txt").write_text(f"{SLOW_TO_END}\nsleep 40\n")
    process = cli.begin("batch", "-j1", "jobs.txt")
    [kept] = eventually(lambda: sup.list("unfinished"))
    tree = await_sleepers(sup.get(kept.id), 1)
    process.send_signal(signal.SIGINT)
    _, said = process.communicate(timeout=30)
    assert survivors(tree) == [] and b"goes on" not in said
