"""Progress bars. They are drawn only inside ``show_progress``, and only on a terminal."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_enabled = ContextVar("is_progress_enabled", default=False)


@contextmanager
def show_progress() -> Iterator[None]:
    """Draw a bar on standard error, if that is a terminal, for work that lasts over a second."""
    token = _is_enabled.set(sys.stderr.isatty())
    try:
        yield
    finally:
        _is_enabled.reset(token)


@contextmanager
def track_progress(label: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that any thread may call with the number of units that it finished."""
    if not _is_enabled.get():
        yield lambda count: None
        return
    from tqdm import tqdm

    lock = threading.Lock()
    with tqdm(desc=label, total=total, unit=f" {unit}", delay=1, leave=False) as bar:

        def advance(count: int) -> None:
            with lock:
                bar.update(count)

        yield advance


@contextmanager
def announce_step(label: str, seconds: float) -> Iterator[None]:
    """Name one call that cannot report its progress, if it is expected to last over a second."""
    if not _is_enabled.get() or seconds < 1:
        yield
        return
    from tqdm import tqdm

    with tqdm(desc=label, bar_format="{desc} ...", leave=False):
        yield
