"""Output that is written atomically, and never replaces an input."""

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpu_pe.errors import InputError

type PathLike = str | os.PathLike[str]

# The directories that unfinished blocks have created, and whether each is a staging directory.
# A thread holds the lock while it creates, renames or removes their contents.
_created: dict[Path, bool] = {}
_lock = threading.RLock()


def check_outputs(
    directory: PathLike | None, names: Iterable[str], inputs: Iterable[PathLike | None] = ()
) -> None:
    """Refuse, before any long work, files that could not or must not be written in ``directory``.

    None is for a run that writes nothing.
    """
    if directory is None:
        return
    directory = Path(directory)
    ancestor = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not ancestor.is_dir():
        raise InputError(f"cannot write in {directory}: {ancestor} is not a directory")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise InputError(f"cannot write in {directory}: permission denied")
    sources = [path for path in inputs if path is not None and Path(path).exists()]
    for name in names:
        target = Path(os.path.realpath(directory / name))
        if not target.exists():
            continue
        if not target.is_file():
            raise InputError(f"cannot write {directory / name}: it is not a regular file")
        if source := next(filter(target.samefile, sources), None):
            raise InputError(
                f"writing {directory / name} would replace the input {source}; choose another path"
            )


@contextmanager
def stage_directory(
    directory: PathLike, inputs: Iterable[PathLike | None] = ()
) -> Iterator[Callable[[str], Path]]:
    """Yield ``stage(name)``, which returns the temporary path for writing ``directory/name``.

    The files are renamed together when the block ends without an error. Until then, and
    after an error, the directory's earlier files are as they were.
    """
    directory, inputs = Path(directory), list(inputs)
    check_outputs(directory, [], inputs)
    staged: dict[Path, Path] = {}
    with _lock:
        parents = [path for path in (directory, *directory.parents) if not path.exists()][::-1]
        directory.mkdir(parents=True, exist_ok=True)
        _created.update(dict.fromkeys(parents, False))

    def stage(name: str) -> Path:
        check_outputs(directory, [name], inputs)
        target = Path(os.path.realpath(directory / name))
        if target not in staged:
            # Beside the target, since a rename cannot cross file systems; in its own directory,
            # so that the file keeps its suffix and gets ordinary permissions.
            with _lock:
                staged[target] = Path(tempfile.mkdtemp(prefix=".gpu-pe-", dir=target.parent), name)
                _created[staged[target].parent] = True
        return staged[target]

    try:
        yield stage
        _commit_files(staged)
    except OSError as error:
        error.filename = error.filename or str(directory)  # a full disk names no file
        raise
    finally:
        with _lock:
            _remove_directories([*parents, *(path.parent for path in staged.values())])


@contextmanager
def stage_file(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> Iterator[Path]:
    """Yield a temporary path, which replaces ``path`` when the block ends without an error."""
    path = Path(path)
    with stage_directory(path.parent, inputs) as stage:
        yield stage(path.name)


def abort_staging() -> None:
    """Remove all staged files, from any thread of a process that is about to exit.

    It waits for renames in progress, and keeps the lock so that no others start.
    """
    _lock.acquire()
    _remove_directories(list(_created))


def _remove_directories(paths: list[Path]) -> None:
    """Staging directories with their contents, and other directories if they are empty."""
    for path in reversed(paths):
        with suppress(OSError):
            if _created.pop(path, False):
                # After the rename, a thread that is still writing cannot add a file.
                shutil.rmtree(path.rename(f"{path}-removed"), ignore_errors=True)
            else:
                path.rmdir()


def _commit_files(staged: dict[Path, Path]) -> None:
    for target, temporary in staged.items():
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())  # a full disk may show only now
        if target.exists():
            shutil.copymode(target, temporary)
    with _lock, _defer_interrupts():
        for target, temporary in staged.items():
            temporary.replace(target)


@contextmanager
def _defer_interrupts() -> Iterator[None]:
    """Ctrl-C between two renames would leave old results beside new ones."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    pending: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: pending.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            signal.raise_signal(signal.SIGINT)
