"""Exits while daemon threads are inside the core. `.ci/run` also runs it from each installation,
since only a wheel that is linked for other machines can crash here."""

import threading

import runward

supervisor, busy = runward.Supervisor(), threading.Semaphore(0)


def list_for_ever():
    while True:
        supervisor.list()
        busy.release()


for _ in range(3):
    threading.Thread(target=list_for_ever, daemon=True).start()
for _ in range(30):
    busy.acquire()
