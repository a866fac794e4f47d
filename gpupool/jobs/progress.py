"""Progress bars, for terminals and notebooks."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from gpupool.transport.copying import start_thread

Progress: TypeAlias = bool | str  # a string labels the bar


@contextlib.contextmanager
def showing(progress: Progress, counts: Callable[[], tuple[int, int | None]]) -> Iterator[None]:
    """Show (done, total) from a thread of its own, so that the work never waits for a screen."""
    if not progress:
        yield
        return
    label = progress if isinstance(progress, str) else None
    bar = _bar_class()(total=counts()[1], desc=label, unit="task")
    over = threading.Event()

    def draw() -> None:
        done, bar.total = counts()
        if widget := getattr(bar, "container", None):  # a notebook's bar does not follow `total`
            widget.children[1].max = bar.total or 1
        bar.update(done - bar.n)

    def keep_drawing() -> None:
        while not over.wait(0.1):
            draw()

    thread = threading.Thread(target=keep_drawing, name="gpupool-progress", daemon=True)
    start_thread(thread)
    try:
        yield
    finally:
        over.set()
        thread.join()
        draw()
        bar.close()


@functools.cache
def _bar_class() -> Any:
    with warnings.catch_warnings(action="ignore"):  # without ipywidgets, the text bar will do
        from tqdm.auto import tqdm

    # By default tqdm leaves a thread and a semaphore behind.
    return type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
