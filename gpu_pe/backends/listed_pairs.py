"""A metric on listed pairs: each of some objects against its own candidates."""

import math

import numpy as np

from gpu_pe.arrays import to_host
from gpu_pe.backends.base import Backend
from gpu_pe.backends.tiling import PackedRows
from gpu_pe.metrics import Metric, Objects
from gpu_pe.metrics.base import choose_compute_dtype
from gpu_pe.metrics.dtw import Dtw
from gpu_pe.threads import split_range

# The overhead of one compute_pairwise, as the time that a CPU core would need for the work lost.
_CALL_SECONDS = {"cpu": 2e-4, "cuda": 0.5}


class ListedPairs:
    """DTW has kernels for listed pairs. Other metrics compute small blocks that contain them."""

    def __init__(self, backend: Backend, metric: Metric, objects: Objects) -> None:
        self.backend, self.metric, self.objects = backend, metric, objects
        self._pair_seconds = metric.estimate_pair_seconds(objects, objects)
        if isinstance(metric, Dtw):
            values = backend.asarray(objects.values, choose_compute_dtype(objects))
            padded = backend.xp.concatenate([values, values[:1]]).ravel()  # kernels prefetch a step
            self._series = PackedRows(padded, backend.asarray(objects.offsets * values.shape[1]))

    def compute_distances(self, rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """The distances from object ``rows[i]`` to the objects ``candidates[i]``, on the host.

        A row of ``candidates`` may end in padding, the index ``len(objects)``, at infinity.
        """
        out = np.empty(candidates.shape, self.objects.dtype)
        if isinstance(self.metric, Dtw):
            out[:] = np.sqrt(self._compute_dtw(self.metric.window, rows, candidates))
            return out
        # The overhead per row falls with a block's height, and the unlisted pairs grow with it.
        row_seconds = self._pair_seconds * candidates.shape[1]
        height = min(256, round(math.sqrt(_CALL_SECONDS[self.backend.name] / row_seconds)))
        for block in split_range(len(rows), height):
            out[block] = self._compute_block(rows[block], candidates[block])
        return out

    def _compute_block(self, rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        out, is_listed = np.full(candidates.shape, np.inf), candidates < len(self.objects)
        columns, inverse = np.unique(candidates[is_listed], return_inverse=True)
        if len(columns):
            x, y = self.objects.take(rows), self.objects.take(columns)
            block = self.backend.compute_pairwise(self.metric, x, y)
            entries = tuple(map(self.backend.asarray, (is_listed.nonzero()[0], inverse)))
            out[is_listed] = to_host(block[entries])
        return out

    def _compute_dtw(
        self, window: int | None, rows: np.ndarray, candidates: np.ndarray
    ) -> np.ndarray:
        """Squared distances."""
        if self.backend.name == "cpu":
            from gpu_pe.backends.cpu.pairwise import compute_listed_dtw
        else:
            from gpu_pe.backends.cuda.pairwise import compute_listed_dtw

        channels = self.objects.values.shape[1]
        max_length = self.objects.longest // channels
        window = window if window is not None and window < max_length else None
        indices = (np.ascontiguousarray(array, np.int64) for array in (rows, candidates))
        pairs = tuple(map(self.backend.asarray, indices))
        return to_host(compute_listed_dtw(self._series, pairs, channels, max_length, window))
