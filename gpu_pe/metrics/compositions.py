"""Distances between compositions: rows of which only the proportions matter."""

import functools
from collections.abc import Callable
from dataclasses import replace
from numbers import Real

import numpy as np

from gpu_pe.arrays import Array, to_host
from gpu_pe.errors import InputError
from gpu_pe.metrics import sparse
from gpu_pe.metrics.objects import Objects, cache_per_objects
from gpu_pe.metrics.reductions import center_rows, count_row_nonzeros, normalize_l1
from gpu_pe.metrics.tables import Euclidean
from gpu_pe.metrics.transforms import check_abundances, to_relative_abundance


class Hellinger(Euclidean):
    """The Euclidean distance between the square roots of the relative abundances."""

    name = "hellinger"
    compares_abundances = True

    def _validate_objects(self, objects: Objects) -> Objects:
        check_abundances(objects := super()._validate_objects(objects), self.name)
        return objects

    @staticmethod
    def convert_dense(values: Array) -> Array:
        return np.sqrt(normalize_l1(values))

    @staticmethod
    @cache_per_objects
    def convert_sparse(objects: Objects) -> Objects:
        return replace(objects, values=np.sqrt(to_relative_abundance(objects).values))


class Aitchison(Euclidean):
    """The Euclidean distance between centered log-ratios, after adding ``pseudocount``."""

    name = "aitchison"
    is_zero_invariant, is_centered = False, True

    def __init__(self, pseudocount: float = 0) -> None:
        if not (isinstance(pseudocount, Real) and 0 <= float(pseudocount) < 1e140):
            raise InputError(f"pseudocount must be a number of at least 0, not {pseudocount!r}")
        self.pseudocount: float = float(pseudocount)

    def _validate_objects(self, objects: Objects) -> Objects:
        check_abundances(objects := super()._validate_objects(objects), self.name)
        counts = to_host(count_row_nonzeros(objects))
        if not self.pseudocount and counts.min() < objects.shape[1]:
            raise InputError(
                f"aitchison takes logarithms, but {objects.format_name(int(counts.argmin()))} "
                "contains 0; give a pseudocount, such as 1"
            )
        return objects

    @property
    def convert_dense(self) -> Callable[[Array], Array]:
        return _build_centered_log_ratio(self.pseudocount)

    def convert_sparse(self, objects: Objects) -> Objects:
        return _shift_logarithms(objects, self.pseudocount)


@functools.lru_cache  # one function for each pseudocount, since it is a cache key
def _build_centered_log_ratio(pseudocount: float) -> Callable[[Array], Array]:
    return lambda values: center_rows(np.log(values.astype(np.float64) + pseudocount))


@cache_per_objects
def _shift_logarithms(objects: Objects, pseudocount: float) -> Objects:
    """log(x + pseudocount) - log(pseudocount), which is 0 where x is."""
    return sparse.replace_nonzeros(objects, np.log1p(sparse.get_nonzeros(objects) / pseudocount))
