"""The allowlist of targets."""

from __future__ import annotations

from collections.abc import Collection

from runward._errors import DeniedError
from runward._ops import Json, Op, ready
from runward.targets.base import Target
from runward.targets.local import LocalTarget


class Registry:
    def __init__(self, home: str, allowed: Collection[str] | None = None) -> None:
        """`allowed` narrows the allowlist, which is `local` and the targets in the settings."""
        self.home = home
        self.local = LocalTarget(home)
        self._allowed = allowed

    def names(self) -> list[str]:
        return [name for name in ("local",) if self._allowed is None or name in self._allowed]

    def get(self, name: str) -> Target:
        """The target, with no connection made yet. One that is not allowed is `denied`."""
        if name not in self.names():
            hint = f"Allowed: {', '.join(self.names()) or 'none'}."
            raise DeniedError(f"the target {name!r} is not on the allowlist", hint)
        return self.local

    def locate(self, scope: Json, work_id: str) -> Op[Target | None]:
        """The target of work that this machine's store does not have."""
        return ready(None)

    def close(self) -> None:
        self.local.close()
