"""Process trees that announce when they are ready, and their members as the kernel sees them."""

from support import eventually, processes


def start_ready(sup, command, **fields):
    """Starts a shell command, and waits until it has printed `ready`."""
    run = sup.start(command, shell=True, **fields)
    assert run.wait(30, until_output="ready").woke_on == "output"
    return run


def members(run):
    return processes.descendants(run.status().runner_pid)


def await_sleepers(run, count):
    """The tree's pids, once `count` of them have executed `sleep`."""
    runner = run.status().runner_pid

    def when_complete():
        tree = processes.descendants(runner)
        asleep = [pid for pid in tree if processes.command_line(pid).startswith("sleep")]
        return len(asleep) >= count and tree

    return eventually(when_complete)


def survivors(pids):
    return [pid for pid in pids if processes.is_alive(pid)]


def keeper_of(run):
    return processes.parent_of(run.status().runner_pid)


def gated(path):
    """A command that waits, for at most 30 s, until `path` exists."""
    return f"for _ in $(seq 3000); do [ -e '{path}' ] && break; sleep .01; done"
