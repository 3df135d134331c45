"""The distances of objects to their groups' spatial medians.

An indefinite space has no spatial median. As in vegan's ``betadisper``, one is found on the
positive axes and one on the negative axes, and the squared distances to the two are subtracted.
"""

from typing import Any

import numpy as np

from gpu_pe.analysis.squares import SquaredDistances
from gpu_pe.arrays import Array, to_host

# Added to a squared distance, relative to their mean, so that an object at a median has a weight.
_SMOOTHING = 1e-12


def compute_coordinates(squares: SquaredDistances) -> tuple[Array, Array]:
    """The objects on all positive axes, and on all negative ones, in the backend's memory."""
    backend = squares.source.backend
    offsets = backend.asarray(squares.offsets)
    matrix = squares.source.double_center(squares.scaling, offsets, 0.5, np.float64)
    values, vectors = backend.eigh(backend.asarray(matrix), True)
    noise = (4 * squares.input_epsilon + squares.sum_epsilon) * float(abs(values).max())
    coordinates = vectors * abs(values) ** 0.5
    return coordinates[:, values > noise], coordinates[:, values < -noise]


def compute_median_squares(
    xp: Any, coordinates: tuple[Array, ...], batch: Array, tolerance: float, max_steps: int
) -> np.ndarray:
    """(n, count), on the host: the signed squared distances under each column of labels."""
    squares = xp.zeros(batch.T.shape)
    for group in range(int(batch.max()) + 1):
        is_member = group == batch.T
        members = xp.nonzero(is_member)[1].reshape(len(squares), -1)
        positive, negative = (
            _fit_medians(xp, points, members, tolerance, max_steps) for points in coordinates
        )
        squares[is_member] = (positive - negative).ravel()
    return to_host(squares).T


def _fit_medians(xp: Any, points: Array, members: Array, tolerance: float, max_steps: int) -> Array:
    """The squared Euclidean distances of each row of ``members`` to its median.

    Weiszfeld's iteration ends for a row when none of them changes by the fraction ``tolerance``.
    """
    if points.shape[1] < 2:  # on a line the median is not unique; the midpoint is conventional
        values = points.sum(1)[members]
        return (values - xp.median(values, axis=1, keepdims=True)) ** 2
    norms = (points * points).sum(1)[members]
    floors = _SMOOTHING * norms.mean(1, keepdims=True) + 1e-300
    squares, active = xp.ones(members.shape), xp.arange(len(members))
    for _ in range(max_steps):
        cells = xp.arange(len(active))[:, None], members[active]
        previous, weights = squares[active] + floors[active], xp.zeros((len(active), len(points)))
        weights[cells] = previous**-0.5
        medians = weights @ points / weights.sum(1, keepdims=True)
        products = (medians @ points.T)[cells]
        current = (norms[active] - 2 * products + (medians * medians).sum(1)[:, None]).clip(0)
        changes = abs(current - squares[active]) - floors[active] / 100
        squares[active] = current
        if not len(active := active[(changes > tolerance * previous).any(1)]):
            break
    return squares * (squares > 100 * floors)
