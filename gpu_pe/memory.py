"""The available host memory, and the parsing and formatting of byte sizes."""

import math
import re
from collections.abc import Iterator
from numbers import Real
from pathlib import Path

from gpu_pe.errors import InputError

_CGROUP = Path("/sys/fs/cgroup")


def get_available_host_bytes() -> int:
    """The minimum that the machine, this process's cgroups and its rlimits allow."""
    import psutil

    limits = [get_available_cache_bytes()]
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for key, size in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (limit := process.rlimit(key)[0]) != psutil.RLIM_INFINITY:
                limits.append(limit - size)
    return max(0, min(limits))


def get_available_cache_bytes() -> int:
    """The memory for the pages of a file that is already mapped, which no rlimit counts."""
    import psutil

    return min([psutil.virtual_memory().available, *_iterate_cgroup_available_bytes()])


def _iterate_cgroup_available_bytes() -> Iterator[int]:
    """A cgroup's limit applies to its descendants. Cached file pages count as available.

    Pages of shared memory and of a tmpfs cannot be evicted, so they count as used.
    """
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_file = "memory.limit_in_bytes" if controllers else "memory.max"
        usage_keys = ("total_rss", "total_shmem") if controllers else ("anon", "shmem")
        group = Path(name.lstrip("/"))
        for directory in (_CGROUP / controllers / part for part in (group, *group.parents)):
            try:
                limit = int((directory / limit_file).read_text())
                if limit < 1 << 60:  # else there is no limit
                    lines = (directory / "memory.stat").read_text().splitlines()
                    usage = (int(size) for key, size in map(str.split, lines) if key in usage_keys)
                    yield limit - sum(usage)
            except (OSError, ValueError):  # not mounted here, or the limit is "max"
                continue


def parse_bytes(size: float | str) -> int:
    """A number of bytes, or text with a unit: kB to TB count in 1000s, KiB to TiB in 1024s.

    >>> parse_bytes("1.5 GB"), parse_bytes("2KiB"), parse_bytes(1e3)
    (1500000000, 2048, 1000)
    """
    count = float(size) if isinstance(size, Real) and not isinstance(size, bool) else math.nan
    pattern = r"(\d*\.?\d+(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?"
    if isinstance(size, str) and (match := re.fullmatch(pattern, size.strip().lower())):
        number, prefix, binary = match.groups()
        count = float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    if not 1 <= count < math.inf:
        raise InputError(f"memory must be a number of bytes or a size such as '8GB', not {size!r}")
    return int(count)


def format_bytes(size: float) -> str:
    """A size in decimal units.

    >>> format_bytes(3.6e9)
    '3.6 GB'
    """
    for unit in "bytes", "kB", "MB", "GB", "TB":
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.0f} PB"
