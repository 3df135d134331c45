"""Dynamic time warping: the minimum Euclidean distance over all warping paths."""

import math
from numbers import Integral
from typing import Any

from gpu_pe.errors import InputError
from gpu_pe.metrics.base import Encoding, Metric, PairKernels, TileFunction, choose_compute_dtype
from gpu_pe.metrics.objects import Objects
from gpu_pe.metrics.operations import as_unsigned, cast_like, minimum, register_formula, where
from gpu_pe.metrics.packing import as_series, check_values

_BAND_OVERHANG = 8  # about the number of columns by which a strip of rows overhangs the band


class Dtw(Metric):
    """Step i may match step j where j - i lies within ``window`` of the range from 0 to m - n.

    That is the band of Sakoe and Chiba, widened by the difference of the lengths n and m so that
    a path always exists.
    """

    name = "dtw"
    cell_seconds = 1e-10

    def __init__(self, window: int | None = None) -> None:
        if window is not None and (not isinstance(window, Integral) or window < 0):
            raise InputError(
                f"window must be an integer number of steps, at least 0, not {window!r}; "
                "multiply a fraction by the length of the series"
            )
        self.window = None if window is None else int(window)

    def estimate_pair_seconds(self, x: Objects, y: Objects) -> float:
        unbanded_seconds = super().estimate_pair_seconds(x, y)
        if self.window is None or not (len(x) and len(y)):
            return unbanded_seconds
        max_length = int(max(x.lengths.max(), y.lengths.max()))
        length_range = max_length - int(min(x.lengths.min(), y.lengths.min()))
        band_width = 2 * self.window + _BAND_OVERHANG + length_range
        return unbanded_seconds * min(1, band_width / max_length)

    def _validate_objects(self, objects: Objects) -> Objects:
        objects = as_series(super()._validate_objects(objects))
        check_values(objects)
        if len(objects.values) == len(objects) and (channels := objects.values.shape[1]) > 1:
            raise InputError(
                f"every series has one step of {channels} channels; a series is (steps, channels), "
                "so swap the last two axes"
            )
        return objects

    def build_tile_function(self, kernels: PairKernels) -> TileFunction:
        x, y = kernels.x, kernels.y
        is_banded = self.window is not None and self.window < max(x.lengths.max(), y.lengths.max())
        encoding = Encoding(choose_compute_dtype(x, y))
        squared = kernels.build_dtw(encoding, self.window if is_banded else None)
        return lambda rows, columns: kernels.xp.sqrt(squared(rows, columns))


@register_formula
def compute_dtw(
    pair: Any,
    band: Any,
    edge: Any,
    registers: Any,
    channels: int,
    is_multichannel: bool,
    is_banded: bool,
) -> None:
    """Set ``edge[c]`` to the squared distance between ``a`` and the first c steps of ``b``.

    ``a`` has n steps. ``b`` has m: in one GPU thread it is a series, and in a CPU's vector it is
    several, padded, whose ``lengths`` are at least ``min_length``. The table is filled in strips
    whose rows stay in registers, and ``edge`` carries a strip's last row to the next. The first
    strip is padded to full height with rows that no path can use. Loads run one column ahead,
    to hide latency, so ``b`` and ``edge`` need one extra element.
    """
    a, n, b, m = pair
    window, lengths, min_length = band
    x, left, cost = registers
    height, zero, infinity = len(x), cast_like(lengths, 0), cast_like(lengths, math.inf)
    band_center = (lengths - cast_like(zero, n)) * cast_like(zero, 0.5)
    half_width = abs(band_center) + cast_like(zero, window)
    for c in range(m + 1):
        edge[c] = infinity
    first, last = 0, m
    for top in range(-(-n % height), n, height):
        for r in range(height):
            x[r] = cast_like(zero, a[(top + r) * channels]) if top + r >= 0 else infinity
            left[r] = zero if top + r == -1 else infinity
        if is_banded:
            first = max(0, top - window - max(0, n - min_length))
            last = min(m, top + height + window + max(0, m - n))
        corner = zero if top == 0 else edge[first]
        prefetched = b[first * channels], edge[first + 1]
        for c in range(first, last):
            y, up = prefetched
            prefetched = b[as_unsigned((c + 1) * channels)], edge[as_unsigned(c + 2)]
            for r in range(height):
                cost[r] = (x[r] - y) * (x[r] - y)
            if is_multichannel:
                for k in range(1, channels):
                    y = b[as_unsigned(c * channels + k)]
                    for r in range(height):
                        index = as_unsigned(max(top + r, 0) * channels + k)
                        difference = cast_like(zero, a[index]) - y
                        cost[r] = cost[r] + difference * difference
            if is_banded:
                center_offset = cast_like(zero, c - top) - band_center
                for r in range(height):
                    is_in_band = abs(center_offset - cast_like(zero, r)) <= half_width
                    cost[r] = where(is_in_band, cost[r], infinity)
            diagonal, corner = corner, up
            for r in range(height):
                up = cost[r] + minimum(minimum(diagonal, left[r]), up)
                diagonal, left[r] = left[r], up
            edge[as_unsigned(c + 1)] = up
