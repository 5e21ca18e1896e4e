"""The progress bar, with rate and time left. Off a terminal there is none."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress, TaskID


class ProgressBar:
    def __init__(self, console: Console | None) -> None:
        self._console = console
        self._running: tuple[Progress, TaskID] | None = None

    def begin(self, label: str, total_nbytes: int) -> None:
        if self._console is None or not total_nbytes:
            return
        from rich import progress

        self.close()
        bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(bar_width=None),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=5,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._running = (bar, bar.add_task(label, total=total_nbytes))
        bar.start()

    def advance(self, nbytes: int) -> None:
        if running := self._running:
            running[0].advance(running[1], nbytes)

    def close(self) -> None:
        running, self._running = self._running, None
        if running:
            running[0].stop()
