"""Distances between genetic calls, with pairwise deletion of missing calls."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pe.arrays import Array
from gpu_pe.errors import InputError
from gpu_pe.metrics.base import Encoding, PairKernels, TileFunction
from gpu_pe.metrics.objects import Objects, get_array_namespace
from gpu_pe.metrics.operations import cast_like, minimum, register_formula, where
from gpu_pe.metrics.packing import as_table, encode_bases
from gpu_pe.metrics.reductions import Reduction
from gpu_pe.metrics.tables import TableMetric

# One float64 holds both counts exactly: differences * _MAX_SITES + matches.
_MAX_SITES = 1 << 26
_MISSING_CALL = -1  # in prepared objects, so that preparing them again changes nothing
_MAX_GENOTYPE = 2


@register_formula
def count_calls(total: Any, a: Any, b: Any) -> Any:
    increment = where(a == b, cast_like(a, 1), cast_like(a, _MAX_SITES))
    return where(minimum(a, b) == cast_like(a, 0), total, total + increment)


def _encode_calls(values: Array) -> Array:
    """The kernel skips 0, which is also its padding."""
    return values.astype(np.float64) - _MISSING_CALL


class Snp(TableMetric):
    """The number of sites that are called in both samples and differ.

    In an alignment, the calls are A, C, G and T or U. In a table, NaN and negative numbers are
    missing. So is 0, unless the table holds ``genotypes``, as a PLINK .raw file does. With
    ``normalize``, the count is divided by the number of sites called in both.
    """

    name = "snp"
    undefined_reason = "no site is called in both samples"
    cell_seconds = 2e-10

    def __init__(self, normalize: bool = False, genotypes: bool | None = None) -> None:
        self.normalize = bool(normalize)
        self.genotypes = None if genotypes is None else bool(genotypes)

    @property
    def params(self) -> dict[str, Any]:
        """``genotypes=False`` is included, since it differs from the default."""
        return {"normalize": self.normalize, "genotypes": self.genotypes}

    def _validate_objects(self, objects: Objects) -> Objects:
        if objects.kind == "strings":
            objects = replace(objects, values=self._encode_alignment(objects))
        objects = as_table(objects, self.name)
        if objects.shape[1] >= _MAX_SITES:
            raise InputError(
                f"snp takes fewer than {_MAX_SITES:,} sites, not {objects.shape[1]:,}; "
                "remove the invariant sites"
            )
        xp, values = get_array_namespace(objects.values), objects.values
        is_missing = ~(values > 0 if self._is_zero_missing(objects) else values >= 0)
        if (is_missing & (values != _MISSING_CALL)).any():
            values = xp.where(is_missing, _MISSING_CALL, values.astype(objects.dtype, copy=False))
            objects = replace(objects, values=values)
        return super()._validate_objects(objects)

    def _is_zero_missing(self, objects: Objects) -> bool:
        if self.genotypes is not None:
            return not self.genotypes
        if objects.is_genotypes:
            return False
        if (objects.values == 0).any() and not (objects.values > _MAX_GENOTYPE).any():
            raise InputError(
                f"the table has zeros and no value above {_MAX_GENOTYPE}, so 0 may be a genotype "
                "or a missing allele; specify --genotypes or --no-genotypes (the parameter "
                "genotypes in Python)"
            )
        return True

    @staticmethod
    def _encode_alignment(objects: Objects) -> np.ndarray:
        codes = encode_bases(objects)
        for index in np.flatnonzero(codes < 0)[:1]:
            raise InputError(
                f"snp needs a nucleotide alignment, but {chr(objects.values[index, 0])!r} at "
                f"{objects.format_position(index)} is not an IUPAC code or a gap"
            )
        return np.where(codes == 0, _MISSING_CALL, codes)

    def build_tile_function(self, kernels: PairKernels) -> TileFunction:
        encoding = Encoding(np.dtype(np.float64), _encode_calls)
        count = kernels.build_reduction(Reduction(count_calls), encoding)

        def compute_tile(rows: slice, columns: slice) -> Array:
            totals = count(rows, columns)
            differences = kernels.xp.floor(totals / _MAX_SITES)
            site_counts = totals - differences * (_MAX_SITES - 1)
            if self.normalize:
                return differences / site_counts
            return kernels.xp.where(site_counts > 0, differences, np.nan)

        return compute_tile
