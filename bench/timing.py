"""The time and the peak memory of a job, which is a function of no arguments."""

import os
import statistics
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import pytest

from bench.table import format_duration, format_table

# BENCH_TINY=1 runs the GPU's jobs once, at tiny sizes, to try them. The times then mean nothing.
TINY = bool(os.environ.get("BENCH_TINY"))
_WARM_SECONDS = 0.12  # by then the BLAS threads of the job before have stopped spinning
_TIMED_SECONDS = 0.15
_LONG_SECONDS = 1
_CHILD_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def scale_size(n, tiny=280):
    return min(n, tiny) if TINY else n


def run_synchronized(job):
    """Run a job to its end: a GPU returns before its work is done."""
    result = job()
    if cupy := sys.modules.get("cupy"):
        cupy.cuda.Device().synchronize()
    return result


def time_once(job):
    start = time.perf_counter()
    run_synchronized(job)
    return time.perf_counter() - start


def warm_up(job):
    """Compile the job and fill the caches. Returns the time of the last run."""
    times = [time_once(job)]
    while sum(times) < _WARM_SECONDS and not TINY:
        times.append(time_once(job))
    return times[-1]


def choose_round_count(estimate):
    if TINY or estimate > _LONG_SECONDS:
        return 1
    return max(3, min(200, int(_TIMED_SECONDS / estimate)))


def measure_seconds(job):
    warm_up(job)
    times = [time_once(job)]
    return statistics.median(
        times + [time_once(job) for _ in range(choose_round_count(times[0]) - 1)]
    )


def measure_peak_bytes(job, backend="cpu"):
    """The most that the job allocates, its result included: on the host, or on the GPU."""
    if isinstance(job, Process):
        return job.measure_peak_bytes()
    if backend == "cuda":
        import cupy

        (pool := cupy.get_default_memory_pool()).free_all_blocks()
        before = pool.total_bytes()
        run_synchronized(job)
        return max(0, pool.total_bytes() - before)
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def profile_kernels(job):
    """A job's device operations by time, as Markdown. PyTorch's profiler records CuPy's too."""
    profiler = pytest.importorskip("torch.profiler")
    run_synchronized(job)
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
        run_synchronized(job)
    events = [(e.device_time_total / 1e6, e.count, e.key) for e in profile.key_averages()]
    events = sorted((event for event in events if event[0]), reverse=True)
    total = sum(event[0] for event in events), sum(event[1] for event in events), "all"
    rows = [
        [name[:60], str(count), format_duration(time)] for time, count, name in [total, *events[:8]]
    ]
    return format_table(["Kernel", "Launches", "Time"], rows)


class Process:
    """A whole process as a job. It caches its bytecode, as an installed package does."""

    def __init__(self, *arguments, working_directory=None):
        self.arguments = [str(argument) for argument in arguments]
        self.options = {
            "cwd": working_directory,
            "env": os.environ | {"PYTHONDONTWRITEBYTECODE": ""},
        }

    def __call__(self):
        return subprocess.check_output(self.arguments, **self.options)

    def measure_peak_bytes(self):
        """Resident memory. A process inherits its parent's peak, so a small parent starts it."""
        arguments = sys.executable, "-c", _CHILD_PEAK, *self.arguments
        unit = 1 if sys.platform == "darwin" else 1024
        return unit * int(subprocess.check_output(arguments, **self.options))


def make_command(line, working_directory=None):
    return Process(
        Path(sys.executable).with_name("gpu-pe"), *line.split(), working_directory=working_directory
    )


def make_script(text, working_directory=None):
    return Process(sys.executable, "-c", text, working_directory=working_directory)
