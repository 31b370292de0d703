"""Notes and progress, on standard error. Only results go to standard output."""

import contextlib
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ds4jax.collector import collecting_seldom

PATIENCE_SECONDS, TICK_SECONDS = 2, 0.25
LINE_SECONDS, REMINDER_SECONDS = 1, 10  # the least and the most between a log's lines
BAR_COLUMNS = 20


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a closed log must not end a server
        print(text, file=sys.stderr, flush=True)


class Wait(contextlib.AbstractContextManager["Wait"]):
    """Around work that may last. Call it with how much is done, and of how much.

    It shows once it has lasted `PATIENCE_SECONDS`, unless one inside it has too. It must not span a caller's own code.
    """

    def __init__(
        self, label: str, *, of_bytes: bool = False, late: bool = False, aside: Callable[[], str] = str
    ) -> None:
        """If it is `late`, it begins at the first call. `aside` is asked for further words, from another thread."""
        self.label, self._of_bytes, self._late, self._aside = label, of_bytes, late, aside
        self._began_at, self._progress, self._first = 0.0, (0, 0), (0, 0.0)  # the first amount done, and when

    def __enter__(self) -> "Wait":
        if not self._late:
            self._begin()
        return self

    def _begin(self) -> None:
        self._late, self._began_at = False, time.monotonic()
        display.add(self)

    def __exit__(self, *_: object) -> None:
        display.remove(self)

    def __call__(self, done: int, total: int) -> None:
        self._progress = done, total
        if not self._first[0]:
            self._first = done, time.monotonic()
        if self._late:
            self._begin()

    def each[Item](self, items: Sequence[Item]) -> Iterator[Item]:
        for done, item in enumerate(items):
            self(done, len(items))
            yield item

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began_at

    @property
    def percent(self) -> int | None:
        done, total = self._progress
        return 100 * done // total if total else None

    @property
    def figures(self) -> str:
        (done, total), (first, first_at) = self._progress, self._first
        amount = f"{self.percent}%{f' of {total / 2**30:.1f} GiB' * self._of_bytes} after " * bool(total)
        foresees = self._of_bytes and 0 < first < done < total
        left = f"about {(time.monotonic() - first_at) * (total - done) / (done - first):.0f} s left" if foresees else ""
        return "; ".join(filter(None, (f"{amount}{self.seconds:.0f} s", left, self._aside())))


class Display:
    """A bar on a terminal. Elsewhere, if it `logs`, a line for each tenth."""

    def __init__(self) -> None:
        self.logs, self._lock, self.waits, self._ticking = False, threading.RLock(), list[Wait](), False
        self._shown: Wait | None = None
        self._live: Live | None = None
        self._tenth, self._logged_at = 0, 0.0

    def add(self, wait: Wait) -> None:
        with self._lock:
            self.waits.append(wait)
            if not self._ticking:
                threading.Thread(target=self._tick, name="ds4jax-waits", daemon=True).start()
                self._ticking = True

    def remove(self, wait: Wait) -> None:
        """Its bar has gone when this returns."""
        with self._lock:
            self.waits = [other for other in self.waits if other is not wait]
            if wait is self._shown:
                self._shown, live, self._live = None, self._live, None
                if live:
                    with contextlib.suppress(OSError, ValueError):
                        live.stop()

    def _tick(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            with self._lock:
                if not self.waits:
                    self._ticking = False
                    return
                self.update()

    def update(self) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            long = [wait for wait in self.waits if wait.seconds >= PATIENCE_SECONDS]
            if long and not os.environ.get("DS4JAX_NO_PROGRESS"):
                self._show(long[-1])

    def _show(self, wait: Wait) -> None:
        console = self._live.console if self._live else Console(stderr=True, force_jupyter=False)
        is_new, self._shown = wait is not self._shown, wait
        if console.is_interactive:
            return self._draw(console, wait)
        tenth, quiet_seconds = (wait.percent or 0) // 10, time.monotonic() - self._logged_at
        if self.logs and (is_new or quiet_seconds >= (REMINDER_SECONDS if tenth == self._tenth else LINE_SECONDS)):
            self._tenth, self._logged_at = tenth, time.monotonic()
            say(f"{wait.label}: {wait.figures}")

    def _draw(self, console: Console, wait: Wait) -> None:
        if not self._live:
            console.file.write(" " * console.width + "\r")  # which leaves a line only if that has text already
            self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
            self._live.start()
            console.show_cursor()  # Ctrl-C would leave it hidden
        row, bar = Table.grid(padding=(0, 1)), ProgressBar(100, wait.percent or 0, BAR_COLUMNS, wait.percent is None)
        row.add_row(Text(wait.label, no_wrap=True), bar, Text(wait.figures, no_wrap=True))
        self._live.update(row, refresh=True)


display = Display()


@contextlib.contextmanager
def logging_waits() -> Iterator[None]:
    """For a command. A program that calls the library keeps its logs to itself."""
    earlier, display.logs = display.logs, True
    try:
        yield
    finally:
        display.logs = earlier


def imported(name: str) -> ModuleType:
    """One of ours that needs JAX. That takes seconds, and many more the first time."""
    with Wait("starting") as wait, collecting_seldom():
        return [importlib.import_module(each) for each in wait.each(("numpy", "jax", "flax.nnx", name))][-1]
