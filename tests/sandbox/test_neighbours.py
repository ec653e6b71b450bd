"""What a sandbox keeps a run from doing to the user's other processes, where Landlock does not."""

import ctypes
import os
import uuid

from sandbox.test_waiting import said_by

LIBC = """
    import ctypes
    libc = ctypes.CDLL(None, use_errno=True)
    def result(name, *arguments):
        value = getattr(libc, name)(*arguments)
        return errno.errorcode[ctypes.get_errno()] if value == -1 else "ok"
"""


def test_only_its_own_processes_can_be_slowed(sup, project):
    other = sup.start(["sleep", "50"])
    pid = other.status().pid
    before = os.getpriority(os.PRIO_PROCESS, pid)
    code = """
        def slow(pid):
            return [outcome(os.setpriority, os.PRIO_PROCESS, pid, 19),
                    outcome(os.setpriority, os.PRIO_PGRP, pid, 19),
                    outcome(os.sched_setaffinity, pid, os.sched_getaffinity(0)),
                    outcome(os.sched_setscheduler, pid, os.SCHED_BATCH, os.sched_param(0))]
        child = subprocess.Popen(["sleep", "30"], start_new_session=True)
        say(slow(child.pid), slow(0), slow(given))
        child.kill()
    """
    assert said_by(sup, project, code, pid) == [["ok"] * 4, ["ok"] * 4, ["EPERM"] * 4]
    assert os.getpriority(os.PRIO_PROCESS, pid) == before
    other.stop()


def test_only_its_own_system_v_objects_can_be_used(sup, project):
    libc, key, create, remove = ctypes.CDLL(None), uuid.uuid4().int >> 98, 0o1600, 0
    theirs = [libc.shmget(key, 1, create), libc.semget(key, 1, create), libc.msgget(key, create)]
    code = """
    def get(key):
        return [("shmget", key, 1, 0o1600), ("semget", key, 1, 0o1600), ("msgget", key, 0o1600)]
    def use(memory, semaphores, queue):
        return [result("shmat", memory, None, 0),
                result("semop", semaphores, b"\\0\\0\\1\\0\\0\\0", 1),
                result("msgsnd", queue, b"\\1" + bytes(8), 1, 0), result("shmctl", memory, 0, None),
                result("semctl", semaphores, 0, 0), result("msgctl", queue, 0, None)]
    key, *theirs = given
    own, again = ([getattr(libc, name)(*rest) for name, *rest in get(key + 1)] for _ in range(2))
    say(own == again, use(*own), use(*theirs), [result(*call) for call in get(key)])
    """
    try:
        said = said_by(sup, project, LIBC + code, [key, *theirs])
    finally:
        memory, semaphores, queue = theirs
        removals = [libc.shmctl(memory, remove, None), libc.msgctl(queue, remove, None)]
        removals.append(libc.semctl(semaphores, 0, remove))
    assert said == [True, ["ok"] * 6, ["EACCES"] * 6, ["EACCES"] * 3]
    assert removals == [0, 0, 0]


def test_a_message_queue_cannot_be_removed(sup, project):
    libc, name = ctypes.CDLL(None), f"/test-{uuid.uuid4().hex}"
    os.close(libc.mq_open(name.encode(), os.O_CREAT | os.O_RDWR, 0o600, None))
    try:
        said = said_by(sup, project, LIBC + '    say(result("mq_unlink", given.encode()))', name)
    finally:
        removal = libc.mq_unlink(name.encode())
    assert (said, removal) == (["ENOSYS"], 0)


def test_no_filesystem_can_be_set_up(sup, project):
    # In a user namespace, setting up an overlay would write in any directory, unseen by Landlock.
    code = '    say(result("syscall", FSOPEN := 430, b"overlay", 0))'
    assert said_by(sup, project, LIBC + code) == ["ENOSYS"]
