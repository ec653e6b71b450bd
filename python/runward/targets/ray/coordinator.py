"""The actor that sees one batch through, on the head.

Starting an actor takes as long as a thousand short tasks, so one that has finished a batch stays
for a while, and the desk gives it the next.
"""

from __future__ import annotations

from typing import Any

from runward.targets.ray import actors, store
from runward.targets.ray.dispatch import Dispatcher, restart_if_failed

HEAD_STORE = "head"


def remote_coordinator(name: str) -> actors.Remote:
    """For a caller on the head."""
    node_id = actors.this_node()
    return actors.Remote(Coordinator, f"coordinator {name}", node_id, name, max_restarts=-1)


class Coordinator(actors.Actor):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name, self._home = name, actors.state_directory(HEAD_STORE)
        self._dispatchers: dict[tuple[str, int], Dispatcher] = {}
        # After a crash it goes on by itself, whether or not anyone calls.
        for appointment in store.appointments(self._home):
            if appointment.coordinator == name:
                self._dispatcher(appointment.batch_id, appointment.round)

    def _dispatcher(self, batch_id: str, round: int) -> Dispatcher | None:
        key, directory = (batch_id, round), store.BatchDirectory(self._home, batch_id)
        if key not in self._dispatchers:
            # The appointment is written before the round is opened, and removed after it is closed.
            if directory.coordinator(round) != self._name or not directory.journal.exists():
                return None
            self._dispatchers[key] = dispatcher = Dispatcher(directory, round)
            running = self.spawn(dispatcher.run())
            running.add_done_callback(restart_if_failed)
            running.add_done_callback(lambda _: self._dispatchers.pop(key))
        return self._dispatchers[key]

    async def about(self, batch_id: str, round: int, method: str, *arguments: object) -> Any:
        """Calls a method of the round's `Dispatcher`. None if the round is over."""
        dispatcher = self._dispatcher(batch_id, round)
        return dispatcher and await getattr(dispatcher, method)(*arguments)
