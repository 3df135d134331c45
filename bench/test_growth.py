"""How time and memory grow with ten times the objects, beside the growth of the work itself."""

import functools

import numpy as np
import pytest

import gpu_pe
from bench.matrices import LARGE, make_distances
from bench.timing import measure_peak_bytes, measure_seconds, scale_size

# Each takes a matrix and its four groups.
MATRIX_JOBS = {
    "`embed`, k = 16": lambda d, _, **options: gpu_pe.embed(d, 16, **options),
    "`commonality`": lambda d, _, **options: gpu_pe.commonality(d, **options),
    "`nearest_combination`, 4 centroids": lambda d, y, **options: gpu_pe.nearest_combination(
        d, gpu_pe.centroid_weights(y), **options
    ),
    "`permanova`, 99 permutations": lambda d, y, **options: gpu_pe.permanova(d, y, 99, **options),
    "`permdisp`, 99 permutations": lambda d, y, **options: gpu_pe.permdisp(d, y, 99, **options),
    "`kmeans`, 4 clusters": lambda d, _, **options: gpu_pe.kmeans(d, 4, **options),
}


@pytest.fixture
def measure_growth(topic, backend):
    def measure(name, job, inputs, power):
        """``inputs`` are the arguments of the smaller job and of the larger."""
        jobs = [functools.partial(job, *arguments, backend=backend) for arguments in inputs]
        times, peaks = (
            [measure_seconds(call) for call in jobs],
            [measure_peak_bytes(call, backend) for call in jobs],
        )
        sizes = " to ".join(f"{len(arguments[0]):,}" for arguments in inputs)
        topic.add_growth(f"{name}, {sizes}", backend, times, peaks, 10**power)

    return measure


@pytest.mark.parametrize("name", MATRIX_JOBS)
def test_matrix_jobs(measure_growth, backend, name):
    matrix = make_distances("braycurtis", LARGE[backend], "float32", backend)
    matrices = matrix[: len(matrix) // 10, : len(matrix) // 10].copy(), matrix
    measure_growth(name, MATRIX_JOBS[name], [(d, np.arange(len(d)) % 4) for d in matrices], 2)


def test_embed_batch(measure_growth):
    points = np.random.default_rng(0).random((scale_size(200_000), 12, 1), np.float32)
    stack = abs(points - points.swapaxes(1, 2)) ** 1.2
    inputs = (stack[: len(stack) // 10], 3), (stack, 3)
    measure_growth("`embed_batch`, matrices of n = 12", gpu_pe.embed_batch, inputs, 1)


def test_a_million_series_from_landmarks(measure_growth, add_note):
    shape, errors = (scale_size(1_000_000, 100), scale_size(48, 6)), []
    series = np.random.default_rng(0).standard_normal(shape, np.float32).cumsum(1)

    def job(x, backend):
        embedding = gpu_pe.embed(
            x, scale_size(10, 2), metric="dtw", landmarks=scale_size(64, 8), backend=backend
        )
        errors.append(embedding.landmarks.error)

    measure_growth(
        "`embed`, DTW, 48 steps, 64 landmarks", job, [(series[: shape[0] // 10],), (series,)], 1
    )
    add_note(f"The landmarks' estimate of their error for the million series is {errors[-1]:.1%}.")
