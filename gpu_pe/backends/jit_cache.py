"""A disk cache for Numba kernels that never fails a call and never returns outdated code.

Numba's own cache raises if no directory is writable, if the disk is full or if a file is damaged,
and it ignores changes to a callee in another file. Here Numba still selects the directory and
serializes the code, but each entry is one checksummed file, and any failure is a cache miss.
"""

import contextlib
import functools
import hashlib
import pickle
import re
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

_FROM_IMPORT = re.compile(r"^from ([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def compile_cached(function: Callable[..., Any] | None = None, **njit_options: Any) -> Any:
    """``numba.njit(nogil=True, **njit_options)`` with the disk cache. Usable as a decorator."""
    if function is None:
        return functools.partial(compile_cached, **njit_options)
    return attach_cache(njit(**{"nogil": True, **njit_options})(function))


def attach_cache(dispatcher: Any) -> Any:
    """Enable the disk cache on a CPU or CUDA dispatcher that has not compiled anything yet.

    The function may be a closure over constants and over plain module-level functions. A closure
    over a jitted function misses the cache in every process.
    """
    if not hasattr(dispatcher, "enable_caching"):  # NUMBA_DISABLE_JIT, or the CUDA simulator
        return dispatcher
    function = dispatcher.py_func
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    if captured:  # variants of one closure would otherwise share a symbol name
        variant = repr([getattr(value, "__name__", value) for value in captured])
        function.__qualname__ = f"{function.__name__}_{_hash_text(variant)[:12]}"
    modules = {value.__module__ for value in [function, *captured] if callable(value)}
    try:
        source_digest = _hash_sources(function.__module__.partition(".")[0], frozenset(modules))
        dispatcher.enable_caching()
    except (OSError, RuntimeError):  # no source files, or no writable cache directory
        return dispatcher
    cache = dispatcher._cache
    cache._cache_file = _EntryStore(cache._cache_file, source_digest)
    # Saving checks again that the directory is writable, outside the store.
    cache._guard_against_spurious_io_errors = lambda: contextlib.suppress(OSError)
    return dispatcher


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@functools.cache
def _hash_sources(package: str, modules: frozenset[str]) -> str:
    """Hash the source of ``modules`` and of all modules of ``package`` that they import from."""
    sources: dict[str, str] = {}
    pending = list(modules)
    while pending:
        name = pending.pop()
        path = getattr(sys.modules.get(name), "__file__", None)
        if path is None or name in sources or name.partition(".")[0] != package:
            continue
        sources[name] = Path(path).read_text(encoding="utf-8")
        for parent, members in _FROM_IMPORT.findall(sources[name]):
            pending += [parent, *(f"{parent}.{member}" for member in re.findall(r"\w+", members))]
    return _hash_text("".join(sources[name] for name in sorted(sources)))


class _EntryStore:
    """Replaces Numba's ``IndexDataCacheFile``, whose index can refer to another entry's data."""

    def __init__(self, original: Any, source_digest: str) -> None:
        self._path_prefix = original._index_path.removesuffix(".nbi")
        self._serialize = original._dump
        self._version = f"{original._version} {source_digest}".encode()

    def load(self, key: Any) -> Any:
        """The data saved for ``key``, or None. The caller suppresses ``OSError``."""
        content = self._get_path(key).read_bytes()
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != self._compute_checksum(payload):
            return None
        saved_key, data = pickle.loads(payload)
        return data if saved_key == key else None

    def save(self, key: Any, data: Any) -> None:
        payload, path = self._serialize((key, data)), self._get_path(key)
        temporary = path.with_suffix(f".{uuid.uuid4().hex[:16]}")
        try:
            temporary.write_bytes(self._compute_checksum(payload) + payload)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)

    def _get_path(self, key: Any) -> Path:
        return Path(f"{self._path_prefix}.{_hash_text(repr(key))[:16]}.nbc")

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._version + payload).digest()
