"""The sizes at which the GPU overtakes the CPU, beside the choice of ``backend="auto"``.

Input and results are on the host. Warm is a repeated library call. Cold is a whole process that
runs one job, as a command does, with the compiled kernels already in their disk caches.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import gpu_pe
from bench.matrices import make_distances
from bench.table import format_duration
from bench.timing import TINY, Process, measure_seconds, time_once
from gpu_pe.backends import BackendRequest

JOBS = {
    "embed": lambda matrix, backend: gpu_pe.embed(matrix, backend=backend),
    "permanova": lambda matrix, backend: gpu_pe.permanova(
        matrix, np.arange(len(matrix)) % 4, 9 if TINY else 999, backend=backend
    ),
}
WARM_SIZES = {
    "embed": (200, 500, 1000, 2000, 4000, 8000, 16_000),
    "permanova": (200, 500, 1000, 2000, 4000),
}
COLD_SIZES = {"embed": (2000, 16_000, 32_000), "permanova": (2000, 16_000)}


def print_row(mode, name, n, times, chosen):
    print(f"| `{name}` | {mode} | {n:,} | {' | '.join(map(format_duration, times))} | {chosen} |")


def measure_warm(name, matrix):
    times = [measure_seconds(lambda b=b: JOBS[name](matrix, b)) for b in ("cpu", "cuda")]
    print_row("warm", name, len(matrix), times, JOBS[name](matrix, "auto").backend)


def measure_cold(name, matrix):
    with tempfile.TemporaryDirectory() as directory:
        np.save(path := Path(directory, "matrix.npy"), matrix)
        processes = [
            Process(sys.executable, "-m", "bench.crossover", name, path, b) for b in ("cpu", "cuda")
        ]
        times = [time_once(process) for process in processes]
    print_row(
        "cold", name, len(matrix), times, JOBS[name](matrix, BackendRequest("auto", True)).backend
    )


def main():
    print("| Job | Process | n | CPU | GPU | `auto` |\n| --- | --- | --- | --- | --- | --- |")
    for measure, sizes in (measure_warm, WARM_SIZES), (measure_cold, COLD_SIZES):
        for name in JOBS:
            for n in [40] if TINY else sizes[name]:
                measure(name, make_distances("braycurtis", n, "float32", "cuda").get())


if __name__ == "__main__":
    if sys.argv[1:]:
        name, path, backend = sys.argv[1:]
        JOBS[name](np.load(path, mmap_mode="r"), BackendRequest(backend, is_one_shot=True))
    else:
        main()
