"""What appears over the table: a question, and the help."""

from __future__ import annotations

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Label

_HELP = """\
Up, down   Select a row, and show its log
Tab        Move between the table and the log
/          Search the table, or the log if you are in it
Enter      Keep the search, and go back
Escape     Clear the search
s          Stop the selected work, after a question
r          Restart it, after a question
?          Show or close this help
q, Ctrl-C  Leave, and stop nothing

↻          How often it has been restarted
PORTS      Where its processes really listen
CPU        100% is one core"""


class Confirmation(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)", "Yes"),
        Binding("n,escape,q", "dismiss(False)", "No"),
    ]
    DEFAULT_CSS = """
    Confirmation { align: center middle; }
    Confirmation Label { border: round $warning; padding: 1 2; }
    """

    def __init__(self, question: str) -> None:
        super().__init__()
        self._question = question

    def compose(self) -> ComposeResult:
        yield Label(f"{self._question} (y/n)", markup=False)


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("question_mark,escape,enter,q", "dismiss", "Close")
    ]
    DEFAULT_CSS = """
    Help { align: center middle; }
    Help VerticalScroll {
        width: 64; max-width: 100%; height: auto; max-height: 100%;
        border: round $primary; padding: 0 2;
    }
    Help Label { width: 100%; }
    """

    def compose(self) -> ComposeResult:
        with VerticalScroll() as box:
            box.border_title, box.border_subtitle = "runward top", "Escape closes"
            yield Label(_HELP, markup=False)
