import io
from functools import partialmethod

import pytest
import tqdm

from gpu_pe.progress import announce_step, show_progress, track_progress


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(tqdm.tqdm, "update", partialmethod(lambda bar, count: bar.refresh()))
    with show_progress():
        with track_progress("counting", 3, "rows") as advance:
            advance(1)
        with announce_step("waiting", 60), announce_step("blinking", 0.1):
            pass
    shown = [word in stream.getvalue() for word in ("counting", "waiting", "blinking")]
    assert shown == [terminal, terminal, False]
