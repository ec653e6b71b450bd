"""What the blocking and the async handles of runs and batches have in common."""

from collections.abc import Iterable

from runward._base.errors import InvalidArgumentError
from runward._client.routing import Client, Ref
from runward._model.results import BatchStatus, Status


class Holder:
    """A public object that makes its calls through a client, which users do not see."""

    _client: Client


def client_of(holder: Holder) -> Client:
    return holder._client


class Handle(Holder):
    def __init__(
        self, client: Client, work: Ref | Status | BatchStatus, found_as: str | None = None
    ) -> None:
        self._client = client
        self._ref = work if isinstance(work, Ref) else Ref.of(work)
        #: The id or name that the caller gave. A stop by name reaches further.
        self._found_as = found_as or self._ref.id

    @property
    def id(self) -> str:
        return self._ref.id

    def __repr__(self) -> str:
        kind = type(self)
        return f"<{kind.__module__}.{kind.__name__} {self.id} on {self._ref.target}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self._ref == other._ref

    def __hash__(self) -> int:
        return hash(self._ref)


def refs_of(work: Iterable[Handle | str]) -> list[Ref]:
    if isinstance(work, str | Handle):
        raise InvalidArgumentError("a list of runs or batches is needed", "Put this one in a list.")
    return [each._ref if isinstance(each, Handle) else Ref(each) for each in work]
