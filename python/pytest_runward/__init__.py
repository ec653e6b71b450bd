"""The pytest plugin. Every pytest loads it, so it is outside `runward` and imports none of that."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    import runward


@pytest.fixture
def runward_supervisor(pytestconfig: pytest.Config) -> Iterator[runward.Supervisor]:
    """A `runward.Supervisor` whose work ends with the test, even if pytest is killed.

    If the test fails, the report has the output of each run.
    """
    from runward._testing import supervisor_for_a_test

    yield from supervisor_for_a_test(pytestconfig.pluginmanager)
