"""The interface of a metric."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from gpu_pe.arrays import Array
from gpu_pe.errors import InputError
from gpu_pe.metrics.objects import Objects
from gpu_pe.metrics.packing import pack_objects
from gpu_pe.metrics.sparse import as_dense
from gpu_pe.threads import get_thread_count

type TileFunction = Callable[[slice, slice], Array]
"""Returns a new array of results for a slice of ``x`` and a slice of ``y``."""

type PairKernels = Any
"""A backend's kernels for two sets: see ``gpu_pe.backends.tiling.PairKernels``."""


class Encoding(NamedTuple):
    """The values as a kernel reads them: ``convert(values)``, if given, in this dtype."""

    dtype: np.dtype
    convert: Callable[[Array], Array] | None = None


class Overlap(NamedTuple):
    """A distance between sparse rows with sums r_a and r_b, from m = sum min(a, b).

    The numerator is r_a + r_b - 2 m, which is sum |a - b| for nonnegative rows. The denominator is
    1, the sum r_a + r_b, or the union r_a + r_b - m. With ``is_product``, r is the sum of squares
    and m = sum a b, so the numerator is sum (a - b)^2.
    """

    denominator: Literal["one", "sum", "union"]
    is_product: bool = False


class Metric:
    """A distance metric with its parameters.

    Attributes
    ----------
    name : str
    params : dict
        ``resolve_metric(name, params)`` rebuilds a built-in metric, and JSON can hold both.
    builtin : bool
        False for a user's function.
    reads_strings, reads_rows : bool
        Whether it accepts only strings; whether it compares table rows feature by feature.
    reads_sparse : bool
        Whether a sparse table stays sparse.
    """

    name: str
    reads_strings = reads_rows = reads_sparse = False
    builtin = True
    undefined_reason = "the result overflows"  # the cause of a non-finite distance
    cell_seconds: float  # one core's time for a feature of a pair, or a cell of its recurrence

    def __repr__(self) -> str:
        return f"resolve_metric({self.name!r}, {self.params})"

    @property
    def params(self) -> dict[str, Any]:
        """The attributes, except False ones, which an older release may not accept."""
        return {name: value for name, value in vars(self).items() if value is not False}

    @property
    def source(self) -> Any:
        """The ``metric`` argument of ``resolve_metric``."""
        return self.name

    def prepare_objects(self, data: Any) -> Objects:
        """Validate raw objects and pack them. The result may be a view of ``data``."""
        objects = pack_objects(data, rows=self.reads_rows)
        return self._validate_objects(objects if self.reads_sparse else as_dense(objects))

    def align_features(self, x: Objects, y: Objects) -> tuple[Objects, Objects]:
        """Two prepared sets, with the same features in the same order."""
        return x.reorder_features(y), y

    def choose_layout(self, x: Objects, y: Objects) -> tuple[Objects, Objects]:
        """Two aligned sets as the kernels read them: both sparse, or neither."""
        return x, y

    def estimate_pair_seconds(self, x: Objects, y: Objects) -> float:
        """One core's estimated time for an average pair."""
        cells = len(x.values) / max(1, len(x)) * len(y.values) / max(1, len(y))
        return 2e-9 + self.cell_seconds * cells * x.values.shape[1]

    def estimate_cpu_seconds(self, x: Objects, y: Objects | None = None) -> float:
        """The estimated time of ``compute_pairwise`` on the CPU, for ``choose_backend``."""
        other = x if y is None else y
        pairs = len(x) * len(other) / (2 if y is None else 1)
        return pairs * self.estimate_pair_seconds(x, other) / get_thread_count()

    def build_tile_function(self, kernels: PairKernels) -> TileFunction:
        """Distances between ``kernels.x`` and ``kernels.y``; NaN where undefined."""
        raise NotImplementedError

    def _validate_objects(self, objects: Objects) -> Objects:
        """The objects in the form that this metric needs, or an error."""
        if (objects.kind == "strings") != self.reads_strings:
            kinds = "strings, not numbers" if self.reads_strings else "numbers, not strings"
            raise InputError(f"the metric {self.name} compares {kinds}")
        return objects


def choose_compute_dtype(*sets: Objects) -> np.dtype:
    """float32 for float32 input, unless squares would overflow or long sums lose accuracy."""
    for objects in sets:
        if objects.dtype != np.float32 or objects.longest > 4096:
            return np.dtype(np.float64)
        if (max_magnitude := max(map(abs, objects.bounds))) and not 1e-9 < max_magnitude < 1e14:
            return np.dtype(np.float64)
    return np.dtype(np.float32)
