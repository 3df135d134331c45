"""Ctrl-C, SIGTERM and SIGHUP, sent to a command's process during a call that does not return."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.spaces import STAR

# The target blocks in C, retrying after each signal, with the GIL held (PyDLL) or released (CDLL).
SCRIPT = """
import ctypes, signal, sys
import gpu_pe.geometry.embed, gpu_pe.geometry.embedding as embedding
from gpu_pe.cli.main import main

def block(*args, **kwargs):
    library, mutex = ctypes.{library}(None), ctypes.create_string_buffer(256)
    library.pthread_mutex_lock(mutex)
    print("blocked", flush=True)
    library.pthread_mutex_lock(mutex)

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # it is ignored under nohup
{target} = block
sys.exit(main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it blocks on a zero-initialised mutex")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize(
    ("target", "library", "output"),
    [
        ("gpu_pe.geometry.embed.embed", "PyDLL", "."),
        ("embedding.Embedding.save", "CDLL", "."),
        ("embedding.Embedding.save", "CDLL", "new/nested"),
    ],
)
def test_signal_terminates_a_blocked_command_and_cleans_up(
    tmp_path, number, target, library, output
):
    np.save(tmp_path / "d.npy", STAR)
    (tmp_path / "coordinates.tsv").write_text("earlier")
    script = SCRIPT.format(target=target, library=library)
    with subprocess.Popen(
        [sys.executable, "-c", script, "embed", "d.npy", "-o", output],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        stdout=subprocess.PIPE,
    ) as process:
        try:
            assert process.stdout.readline() == b"blocked\n"
            assert any(tmp_path.rglob(".gpu-pe-*")) == (library == "CDLL")
            process.send_signal(number)
            assert process.wait(timeout=30) in (-number, 128 + number)  # a shell shows both alike
        finally:
            process.kill()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["coordinates.tsv", "d.npy"]
    assert (tmp_path / "coordinates.tsv").read_text() == "earlier"
