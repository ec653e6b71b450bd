"""The table, the log and the keys."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.events import Hide
from textual.widget import Widget
from textual.widgets import DataTable, Footer, Input, Log

from runward._base.async_driver import run_async
from runward._base.errors import Error
from runward._client.routing import Client, Ref
from runward._client.runs import restart_run
from runward._client.stopping import stop_work
from runward._client.timeline import Line
from runward._model.results import BatchStatus, State, Status
from runward.cli import common
from runward.cli.render import wording, work_table
from runward.cli.top.dialogs import Confirmation, Help
from runward.cli.top.survey import Row, Survey

_REFRESH_S = 1.0
_COMMAND_WIDTH = 36
_HEADERS = ("NAME", "WORKSPACE", "STATE", "↻", "PORTS", "CPU", "MEM", "LAST LINE")
#: By the first word of a phase.
_STYLES = {
    **dict.fromkeys(("ready", "running"), "green"),
    **dict.fromkeys(("starting", "restarting"), "yellow"),
    **dict.fromkeys(("not", "failed,"), "red"),
}


def _label(status: Status | BatchStatus) -> str:
    if isinstance(status, Status) and status.shell_host:
        return common.visible(wording.shell_command(status, _COMMAND_WIDTH))
    return (status.name or status.id)[:24]


def _cells(row: Row) -> list[Text]:
    """As `Text`, since a string would be read as markup."""
    status, phase = row.status, work_table.phase(row.status)
    style = _STYLES.get(phase.split()[0], "")
    if status.state is State.FINISHED:
        style = "dim" if status.success or status.outcome == "stopped" else "red"
    last = Text(common.visible(work_table.last_line(status)))
    return [
        Text(_label(status), "bold"),
        Text(status.workspace[:24]),
        Text(phase, style),
        Text(str(status.attempt - 1) if isinstance(status, Status) else "-", justify="right"),
        Text(work_table.ports(status)),
        Text("-" if row.cpu_percent is None else f"{row.cpu_percent:.0f}%", justify="right"),
        Text(work_table.memory(status), justify="right"),
        last or Text(common.visible(work_table.command(status)[:200]), "dim"),
    ]


def _has_words(text: str, search: str) -> bool:
    folded = text.casefold()
    return all(word in folded for word in search.casefold().split())


def _searched_text(status: Status | BatchStatus) -> str:
    """The last line is left out, because a row would come and go with it."""
    shown = (work_table.phase(status), work_table.ports(status), work_table.command(status))
    return " ".join((status.id, _label(status), status.workspace, *shown))


class _SearchField(Input):
    def on_hide(self, event: Hide) -> None:
        """Textual would take the focus away, though `/` may have opened the field again by now."""
        event.prevent_default()


class _LogPane(Log):
    """Shows the end of its lines, whatever its height becomes, until the user scrolls back."""

    is_following = True

    def follow(self) -> None:
        self.is_following = True
        # Without force, Textual ignores this until it has drawn the scroll bar.
        self.scroll_end(animate=False, force=True)

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        if self.is_vertical_scroll_end:
            self.is_following = True
        elif new_value < old_value:
            self.is_following = False

    def on_resize(self) -> None:
        if self.is_following:
            self.follow()


class Dashboard(App[None]):
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "stop", "Stop"),
        Binding("r", "restart", "Restart"),
        Binding("tab", "switch", "Table or log", priority=True),
        # With priority these act before the next key is routed, which could go to the wrong place.
        Binding("slash", "search", "Search", priority=True),
        Binding("enter", "keep_search", show=False, priority=True),
        Binding("escape", "clear_search", "Clear"),
        Binding("question_mark", "help", "Help"),
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]
    CSS = """
    DataTable { height: auto; max-height: 50%; overflow-x: hidden; }
    Log { height: 1fr; border-top: solid $primary; overflow: auto auto; }
    Log:focus { border-top: double $accent; }
    Input { display: none; }
    """

    def __init__(self, client: Client, survey: Survey) -> None:
        super().__init__()
        self._client, self._survey = client, survey
        self._table: DataTable[Text] = DataTable(
            cursor_type="row", cursor_foreground_priority="renderable"
        )
        self._pane = _LogPane()
        self._input = _SearchField(compact=True, select_on_focus=False)
        #: The words that the table and the log are narrowed to, and which of them `/` last chose.
        self._searches: dict[Widget, str] = {self._table: "", self._pane: ""}
        self._searched: Widget = self._table
        self._all_rows: list[Row] = []
        #: Those that the search has left.
        self._rows: list[Row] = []
        #: What the pane was filled from, so that it is left alone while that stays the same.
        self._logged: tuple[object, ...] = ()

    def compose(self) -> ComposeResult:
        yield self._table
        yield self._pane
        yield self._input
        yield Footer()

    def on_mount(self) -> None:
        for header in _HEADERS:
            self._table.add_column(header, key=header)
        self._keep_current()

    @property
    def _selected(self) -> Status | BatchStatus | None:
        place = self._table.cursor_row
        return self._rows[place].status if 0 <= place < len(self._rows) else None

    @work
    async def _keep_current(self) -> None:
        while True:
            try:
                self._all_rows = await asyncio.to_thread(self._survey.rows)
            except Error as error:
                self._complain(error)
            self._show_rows()
            self._show_log()
            await asyncio.sleep(_REFRESH_S)

    def _show_rows(self) -> None:
        table, selected, search = self._table, self._selected, self._searches[self._table]
        rows = [row for row in self._all_rows if _has_words(_searched_text(row.status), search)]
        table.styles.border_top = ("solid", "yellow") if search else None
        table.border_title = _found(search, len(rows), len(self._all_rows), "row")

        ids = [row.status.id for row in rows]
        is_same_work = ids == [row.status.id for row in self._rows]
        self._rows = rows
        if is_same_work:
            for row in rows:
                for header, cell in zip(_HEADERS, _cells(row), strict=True):
                    if table.get_cell(row.status.id, header) != cell:
                        table.update_cell(row.status.id, header, cell, update_width=True)
            return

        place = ids.index(selected.id) if selected and selected.id in ids else table.cursor_row
        table.clear()
        for row in rows:
            table.add_row(*_cells(row), key=row.status.id)
        table.move_cursor(row=place)

    def on_data_table_row_highlighted(self) -> None:
        self._show_log()

    @work(group="log", exclusive=True)
    async def _show_log(self) -> None:
        pane, status = self._pane, self._selected
        if status is None:
            pane.clear()
            pane.border_title = "Nothing matches" if self._all_rows else "Nothing is running"
            self._logged = ()
            return

        search = self._searches[pane]
        is_same_view = self._logged[:2] == (status.id, search)
        source: tuple[object, ...] = (status.id, search, object())
        if isinstance(status, Status):
            source = (status.id, search, status.stdout_bytes, status.stderr_bytes)
        # Someone who has scrolled back is reading.
        if source == self._logged or (is_same_view and not pane.is_following):
            return

        try:
            lines = await asyncio.to_thread(self._survey.log, status)
        except Error as error:
            self._complain(error)
            return
        self._logged = source
        texts = [text for text in _texts(lines) if _has_words(text, search)]
        title = Text(common.visible(f"{status.id}  {work_table.command(status)[:200]}"))
        found = _found(search, len(texts), len(lines), "recent line")
        pane.border_title = Text("  ").join([found, title]) if search else title
        pane.clear().write_lines(texts)
        pane.follow()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "clear_search":
            return self.focused is self._input or any(self._searches.values())
        if action == "keep_search":
            return self.focused is self._input
        if action == "search" and self.focused is self._input:
            return False
        return action not in ("search", "switch") or len(self.screen_stack) == 1

    def action_switch(self) -> None:
        # A widget's own `focus` and `has_focus` lag behind keys that come together.
        self.set_focus(self._pane if self.focused is self._table else self._table)

    def action_help(self) -> None:
        self.push_screen(Help())

    def action_search(self) -> None:
        is_in_log = self.focused is self._pane
        self._searched = self._pane if is_in_log else self._table
        field = self._input
        field.placeholder = "Search the log" if is_in_log else "Search the table"
        field.value = self._searches[self._searched]
        field.cursor_position = len(field.value)
        field.display = True
        self.set_focus(field)

    def on_input_changed(self) -> None:
        self._searches[self._searched] = self._input.value.strip()
        self._show_rows()
        self._show_log()

    def action_keep_search(self) -> None:
        self.set_focus(self._searched)

    def on_input_blurred(self) -> None:
        self._input.display = self.focused is self._input

    def action_clear_search(self) -> None:
        """While one is being typed it clears that one, and otherwise both."""
        if self.focused is self._input:
            self.set_focus(self._searched)
        else:
            self._searches = dict.fromkeys(self._searches, "")
        self._input.value = ""
        self.on_input_changed()

    def action_stop(self) -> None:
        self._confirm("Stop", self._stop)

    def action_restart(self) -> None:
        if isinstance(self._selected, BatchStatus):
            self.notify("A batch is not restarted. `runward retry` runs what has failed.")
        else:
            self._confirm("Restart", self._restart)

    def _confirm(self, verb: str, act: Callable[[Status | BatchStatus], object]) -> None:
        """It names the work, since rows can move under the cursor just before a key."""
        if status := self._selected:
            question = Confirmation(f"{verb} {_label(status)} in {status.workspace}?")

            def answered(agreed: bool | None) -> None:
                if agreed:
                    act(status)

            self.push_screen(question, answered)

    @work
    async def _stop(self, status: Status | BatchStatus) -> None:
        try:
            result = await run_async(stop_work(self._client, Ref.of(status), {}))
        except Error as error:
            self._complain(error)
        else:
            self.notify(common.visible(wording.sentence(result.status)), markup=False)

    @work
    async def _restart(self, status: Status | BatchStatus) -> None:
        try:
            now = await run_async(
                restart_run(self._client, Ref.of(status), {}, {"lifetime": "detached"})
            )
        except Error as error:
            self._complain(error)
        else:
            self.notify(common.visible(wording.sentence(now)), markup=False)

    def _complain(self, error: Error) -> None:
        self.notify(common.visible(str(error)), severity="error", markup=False)


def _found(search: str, count: int, total: int, noun: str) -> Text:
    return Text(common.visible(f"/{search}: {count} of {wording.counted(total, noun)}"))


def _texts(lines: Sequence[Line]) -> list[str]:
    def tag(run: Status) -> str:
        return "" if run.index is None else f"{run.id.partition('/')[2]} | "

    # The pane drops an empty line.
    return [tag(line.run) + line.text or " " for line in lines]
