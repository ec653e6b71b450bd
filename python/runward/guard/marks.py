"""What the guard remembers of work that it let start, since a status does not tell it."""

from __future__ import annotations

import time

from runward.guard.files import Records, digest

#: As long as finished work is kept.
_KEPT_S = 14 * 86_400


class Marks:
    """Work with no mark is in doubt, so losing one can only make the guard stricter."""

    def __init__(self, home: str) -> None:
        self._plain = Records(home, "plain")
        self._input = Records(home, "input")

    def note_plain(self, work_id: str) -> None:
        """It was given no variable that makes a program's name stand for other code."""
        self._plain.put(work_id, {}, time.time() + _KEPT_S)

    def doubt_about_variables(self, work_id: str) -> str | None:
        is_plain = self._plain.get(work_id.partition("/")[0]) is not None
        return None if is_plain else "its variables may have been overridden when it was started"

    def approve_input(self, run_id: str, account: str | None) -> None:
        self._input.put(digest(run_id, account), {}, time.time() + _KEPT_S)

    def is_input_approved(self, run_id: str, account: str | None) -> bool:
        return self._input.get(digest(run_id, account)) is not None
