"""`min_free_mb`, in a container whose /proc/meminfo is a file of the test's."""

import subprocess

from support import RUNWARD, eventually
from support.hosts import container

#: Values of one width, so that a rewrite in place is never seen half done.
MEMINFO = "MemTotal: 999999 kB\nMemAvailable: {:06} kB\n"


def test_tasks_start_only_while_enough_memory_is_free(sup, tmp_path):
    meminfo = tmp_path / "meminfo"
    meminfo.write_text(MEMINFO.format(2048))
    (tmp_path / "scarce").write_text(MEMINFO.format(2047))
    (tmp_path / "jobs").write_text("true\n" * 20 + "cat scarce 1<>meminfo\n" + "true\n" * 20)

    mounting = ["sh", "-ec", 'mount --bind meminfo /proc/meminfo; exec "$@"', "sh"]
    batch = ["timeout", "50", RUNWARD, "batch", "--min-free-mb", "2", "-j1", "jobs"]
    argv = [*container(), *mounting, *batch]
    with subprocess.Popen(argv, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert "had to wait until 2 MiB of memory was free" in process.stderr.readline()
        eventually(lambda: sup.list_batches()[0].succeeded == 21)
        (status,) = sup.list_batches()
        assert sup.get_batch(status.id).wait(0.3).queued == 20

        with meminfo.open("r+") as file:
            file.write(MEMINFO.format(4096))
        assert process.wait(40) == 0
