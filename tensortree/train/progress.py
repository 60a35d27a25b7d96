"""Progress on standard error: a bar on a terminal, and plain lines elsewhere. A notebook gets one display."""

import html
import importlib
import math
import sys
import time
from datetime import timedelta
from typing import Any

from tensortree import distributed
from tensortree.train.loop_state import Record

RECORD_LINE_INTERVAL_SECONDS = 1.0
STATUS_LINE_INTERVAL_SECONDS = 30.0
REDRAW_INTERVAL_SECONDS = 0.2


def format_scores(scores: dict[str, Any]) -> str:
    """Return text such as `loss 0.12, accuracy 0.97, validation loss 0.15, validation accuracy 0.96`."""
    parts = []
    for name, value in scores.items():
        if isinstance(value, dict):
            parts.append(format_scores({f"{name} {inner}": score for inner, score in value.items()}))
        elif name not in ("step", "epoch"):
            parts.append(f"{name} {value:.4g}")
    return ", ".join(parts)


class ProgressReporter:
    """`term_names` are the loss terms that the bar shows."""

    def __init__(self, step: int, last_step: int | None, term_names: list[str], is_visible: bool) -> None:
        self.last_step, self.term_names = last_step, term_names
        self.is_visible = is_visible and distributed.is_primary_process()
        self.first_update: tuple[int, float] | None = None
        self.last_line_time = time.monotonic()
        self.bar = None
        self.display = _NotebookDisplay() if self.is_visible and _is_in_notebook() else None
        if self.is_visible and not self.display and sys.stderr.isatty():
            from rich import console, progress

            self.bar = progress.Progress(
                progress.BarColumn(bar_width=20),
                progress.TextColumn("{task.description}", markup=False),
                console=console.Console(stderr=True, markup=False, highlight=False),
                auto_refresh=False,
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
            )
            self.task_id = self.bar.add_task("compiling", total=last_step, completed=step)

    def __enter__(self) -> "ProgressReporter":
        if self.bar:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar:
            self.bar.stop()

    def update_progress(self, record: Record, is_record_step: bool, is_last_step: bool) -> None:
        now, step = time.monotonic(), record["step"]
        # The timer starts after the first call, which compiles.
        first_step, first_time = self.first_update = self.first_update or (step, now)
        step_text = f"step {step}" + (f"/{self.last_step}" if self.last_step else "")
        speed_texts = []
        if step > first_step:
            speed = (step - first_step) / (now - first_time)
            speed_texts.append(f"{speed:,.0f} steps/s" if speed >= 10 else f"{speed:.2g} steps/s")
            if self.last_step:
                speed_texts.append(f"{timedelta(seconds=round(max(self.last_step - step, 0) / speed))} left")
        if self.bar:
            terms = format_scores({name: value for name, value in record.items() if name in self.term_names})
            text = "  ".join([step_text, terms, *speed_texts])
            self.bar.update(self.task_id, completed=step, description=text, refresh=True)
        if self.display:
            status, fraction = "  ".join([step_text, *speed_texts]), step / (self.last_step or math.inf)
            self.display.update_display(record if is_record_step else None, status, fraction, is_last_step)
            return
        interval = math.inf if self.bar else STATUS_LINE_INTERVAL_SECONDS
        if is_last_step or now - self.last_line_time > (
            RECORD_LINE_INTERVAL_SECONDS if is_record_step else interval
        ):
            self.last_line_time = now
            self.print_line("  ".join([step_text, format_scores(record), *([] if self.bar else speed_texts)]))

    def print_line(self, text: str) -> None:
        if self.bar:
            self.bar.console.print(text)
        elif self.is_visible:
            print(text, file=sys.stdout if self.display else sys.stderr, flush=True)


class _NotebookDisplay:
    """A bar and the latest scores, redrawn in place."""

    def __init__(self) -> None:
        display = importlib.import_module("IPython.display").display
        self.handle = display({"text/plain": "compiling"}, raw=True, display_id=True)
        self.scores_text, self.last_redraw_time = "", 0.0

    def update_display(self, record: Record | None, status: str, fraction: float, is_last_step: bool) -> None:
        self.scores_text = format_scores(record) if record else self.scores_text
        if is_last_step or time.monotonic() - self.last_redraw_time > REDRAW_INTERVAL_SECONDS:
            text, self.last_redraw_time = f"{status}\n{self.scores_text}", time.monotonic()
            markup = f'<progress value="{fraction:.3f}"></progress><pre>{html.escape(text)}</pre>'
            self.handle.update({"text/plain": text, "text/html": markup}, raw=True)


def _is_in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
