"""Atomic output files."""

import errno
import os
import signal
from pathlib import Path

import pytest

from gpu_pe.atomic import check_outputs, stage_directory, stage_file
from gpu_pe.errors import InputError


def read_contents(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def write_files(directory, text, error=None, inputs=()):
    with stage_directory(directory, inputs) as stage:
        stage("a").write_text(text)
        stage("b").write_text(text)
        if error:
            raise error


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")])
def test_failure_preserves_existing_files(tmp_path, error):
    write_files(tmp_path, "old")
    for directory in tmp_path, tmp_path / "new" / "deeper":
        with pytest.raises(type(error)):
            write_files(directory, "new", error)
        assert read_contents(tmp_path) == {"a": "old", "b": "old"}


def test_sigint_is_deferred_until_the_last_rename(tmp_path, monkeypatch):
    write_files(tmp_path, "old")
    replace = Path.replace

    def replace_and_interrupt(self, target):
        replace(self, target)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Path, "replace", replace_and_interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        write_files(tmp_path, "new")
    signal.signal(signal.SIGINT, previous)
    assert read_contents(tmp_path) == {"a": "new", "b": "new"}


def test_permissions_are_default_or_preserved(tmp_path):
    (tmp_path / "plain").touch()
    (tmp_path / "b").touch(0o600)
    write_files(tmp_path, "new")
    assert (tmp_path / "a").stat().st_mode == (tmp_path / "plain").stat().st_mode
    assert (tmp_path / "b").stat().st_mode & 0o777 == 0o600


def test_symlink_target_is_replaced(tmp_path):
    (tmp_path / "link.npz").symlink_to(tmp_path / "real")
    with stage_file(tmp_path / "link.npz") as temporary:
        assert temporary.suffix == ".npz"
        temporary.write_text("new")
    assert (tmp_path / "link.npz").is_symlink()
    assert (tmp_path / "real").read_text() == "new"


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_is_never_replaced(tmp_path, link):
    (source := tmp_path / "input").write_text("data")
    link(source, tmp_path / "b")
    with pytest.raises(InputError, match="would replace the input"):
        check_outputs(tmp_path, ["a", "b"], [None, source])
    with pytest.raises(InputError, match="would replace the input"):
        write_files(tmp_path, "new", inputs=[source])
    assert read_contents(tmp_path) == {"input": "data", "b": "data"}


def test_unwritable_output_is_rejected_early(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "a").mkdir()
    with pytest.raises(InputError, match="file is not a directory"):
        check_outputs(tmp_path / "file" / "out", ["a"])
    with pytest.raises(InputError, match="not a regular file"):
        check_outputs(tmp_path, ["a"])
