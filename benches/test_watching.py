"""What it costs to look at live work."""

from pathlib import Path

from harness import interleave, timed


def test_details_of_a_listing(sup, figure, rounds):
    runs = [sup.start(["sleep", "120"]) for _ in range(10)]
    contenders = {
        "with details": timed(lambda: sup.list(details=True)),
        "plain": timed(sup.list),
    }
    samples = interleave(contenders, rounds(100))
    assert all(status.rss_bytes for status in sup.list(details=True))
    for run in runs:
        run.stop()
    figure.ratio("Listing 10 live runs with their ports and memory", samples, *contenders)


def test_a_look_for_a_port(sup, figure, rounds):
    run = sup.start(["sleep", "120"])
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists()]
    contenders = {
        "runward": timed(lambda: run.wait(0, until_port=1)),
        "reading /proc/net/tcp": timed(lambda: [table.read_bytes() for table in tables]),
    }
    samples = interleave(contenders, rounds(100))
    run.stop()
    figure.ratio("One look for a listening port", samples, *contenders)
