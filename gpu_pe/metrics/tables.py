"""Distances between the rows of a feature table, as SciPy and vegan define them."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pe.arrays import Array, is_on_device
from gpu_pe.errors import InputError
from gpu_pe.metrics import reductions, sparse, sparse_norms
from gpu_pe.metrics.base import Encoding, Metric, Overlap, PairKernels, TileFunction
from gpu_pe.metrics.objects import Objects, cache_per_objects, match_features
from gpu_pe.metrics.packing import as_table, check_values, encode_bases
from gpu_pe.metrics.reductions import Reduction, build_reduction, count_row_nonzeros
from gpu_pe.metrics.transforms import check_abundances, check_nonnegative, to_relative_abundance

_MAX_SPARSE_DENSITY = 0.15
_MIN_SPARSE_TERMS = 1 << 22  # pairs times features; a smaller job does not amortize packing
_MIN_CONVERTED_SIDE = 256  # the rows and features that amortize converting a dense table
_MIN_ALIGNMENT_LENGTH = 8  # shorter strings of IUPAC letters may be ordinary words


class TableMetric(Metric):
    reads_rows = True
    cell_seconds = 5e-11

    def estimate_pair_seconds(self, x: Objects, y: Objects) -> float:
        values_per_row = min(objects.values.size / max(1, len(objects)) for objects in (x, y))
        return 2e-9 + self.cell_seconds * values_per_row

    def _validate_objects(self, objects: Objects) -> Objects:
        objects = as_table(super()._validate_objects(objects), self.name)
        check_values(objects)
        return objects


class SparseTableMetric(TableMetric):
    """A metric with a dense and a sparse kernel. The tables' size and density select one.

    With ``relative_abundance``, each row is first divided by its total.
    """

    reads_sparse = True
    relative_abundance = False
    is_zero_invariant = True  # a feature that is 0 in both rows does not change the distance
    compares_abundances = False  # a dense table, too, omits the features that it did not observe

    def __init__(self, relative_abundance: bool = False) -> None:
        self.relative_abundance = bool(relative_abundance)

    def _validate_objects(self, objects: Objects) -> Objects:
        objects = super()._validate_objects(objects)
        if self.relative_abundance:
            check_abundances(objects, "relative_abundance")
        return objects

    def align_features(self, x: Objects, y: Objects) -> tuple[Objects, Objects]:
        """A feature that one table lacks is 0 in it, if either table may omit such features."""
        if not (x.features and y.features) or x.features == y.features:
            return x.reorder_features(y), y
        may_omit = "sparse" in (x.kind, y.kind) or self.compares_abundances
        if self.is_zero_invariant and may_omit and set(x.features) != set(y.features):
            return sparse.join_features(x, y), y
        if x.kind != "sparse":
            return x.reorder_features(y), y
        order = match_features(x.features, y.features, "the first set")
        return sparse.map_features(x, np.argsort(order), len(order)), y

    def choose_layout(self, x: Objects, y: Objects) -> tuple[Objects, Objects]:
        is_sparse = x.shape[1] != y.shape[1] or self._should_use_sparse(x, y)
        x, y = (s if (s.kind == "sparse") == is_sparse else _switch_layout(s) for s in (x, y))
        return (_divide_by_totals(x), _divide_by_totals(y)) if self.relative_abundance else (x, y)

    def _should_use_sparse(self, x: Objects, y: Objects) -> bool:
        feature_count, row_count = x.shape[1], len(x) + len(y)
        if len(x) * len(y) * feature_count < _MIN_SPARSE_TERMS:
            return False
        if "sparse" not in (x.kind, y.kind):
            is_small = min(len(x), len(y), feature_count) < _MIN_CONVERTED_SIDE
            if is_small or is_on_device(x.values) or is_on_device(y.values):
                return False
        nonzero_count = _estimate_nonzero_count(x) + _estimate_nonzero_count(y)
        return nonzero_count <= _MAX_SPARSE_DENSITY * row_count * feature_count

    def build_tile_function(self, kernels: PairKernels) -> TileFunction:
        if kernels.x.kind == "sparse":
            return self._build_sparse_function(kernels)
        return self._build_dense_function(kernels)

    @abstractmethod
    def _build_dense_function(self, kernels: PairKernels) -> TileFunction: ...

    @abstractmethod
    def _build_sparse_function(self, kernels: PairKernels) -> TileFunction: ...


@cache_per_objects
def _switch_layout(objects: Objects) -> Objects:
    return sparse.as_dense(objects) if objects.kind == "sparse" else sparse.as_sparse(objects)


@cache_per_objects
def _divide_by_totals(objects: Objects) -> Objects:
    fractions = to_relative_abundance(objects).values.astype(objects.dtype, copy=False)
    return replace(objects, values=fractions)


def _estimate_nonzero_count(objects: Objects) -> float:
    """Exact for a sparse table; from about 64 rows of a dense one."""
    if objects.kind == "sparse":
        return len(objects.values)
    sample = objects.values[:: len(objects) // 64 + 1]
    return int((sample != 0).sum()) * len(objects) / len(sample)


class CityBlock(SparseTableMetric):
    name = "cityblock"

    def _build_dense_function(self, kernels: PairKernels) -> TileFunction:
        return build_reduction(kernels, Reduction(reductions.add_difference))

    def _build_sparse_function(self, kernels: PairKernels) -> TileFunction:
        x, y = map(sparse_norms.split_signs, (kernels.x, kernels.y))
        return sparse_norms.build_power_sum(kernels, x, y, power=1)


class Chebyshev(TableMetric):
    name = "chebyshev"

    def build_tile_function(self, kernels: PairKernels) -> TileFunction:
        return build_reduction(kernels, Reduction(reductions.keep_max_difference))


class Canberra(TableMetric):
    name = "canberra"
    cell_seconds = 2e-10

    def build_tile_function(self, kernels: PairKernels) -> TileFunction:
        return build_reduction(kernels, Reduction(reductions.add_relative_difference))


class Euclidean(SparseTableMetric):
    """From differences, since |a|^2 + |b|^2 - 2a'b cancels for close rows.

    A subclass converts the rows first. With ``is_centered``, it also subtracts each row's mean:
    ``convert_dense`` does so explicitly, and the sparse kernel implicitly.
    """

    name = "euclidean"
    reduction = Reduction(reductions.add_square, reductions.take_root)
    convert_dense: Any = None
    is_centered = False

    def convert_sparse(self, objects: Objects) -> Objects:
        return objects

    def _build_dense_function(self, kernels: PairKernels) -> TileFunction:
        return build_reduction(kernels, self.reduction, self.convert_dense)

    def _build_sparse_function(self, kernels: PairKernels) -> TileFunction:
        x, y = map(self.convert_sparse, (kernels.x, kernels.y))
        if self.is_centered:
            squared = sparse_norms.build_centered_square_sum(kernels, x, y)
        else:
            squared = sparse_norms.build_power_sum(kernels, x, y, power=2)
        return lambda rows, columns: self.reduction.finish(squared(rows, columns), None)


class Cosine(Euclidean):
    """1 - cos is half the squared distance between unit vectors, which does not cancel."""

    name = "cosine"
    undefined_reason = "a row of zeros has no direction"
    reduction = Reduction(reductions.add_square, reductions.halve_total)
    convert_dense = staticmethod(reductions.normalize_l2)
    convert_sparse = staticmethod(sparse_norms.normalize_rows)

    def _build_sparse_function(self, kernels: PairKernels) -> TileFunction:
        distances = super()._build_sparse_function(kernels)
        undefined = kernels.build_outer_sum(sparse_norms.mark_empty_rows, np.dtype(np.float64))
        return lambda rows, columns: distances(rows, columns) + undefined(rows, columns)


class Correlation(Cosine):
    """1 - Pearson's r: the cosine distance between the centered rows."""

    name = "correlation"
    undefined_reason = "a constant row has no correlation"
    is_zero_invariant, is_centered = False, True
    convert_dense = staticmethod(reductions.standardize_rows)
    convert_sparse = staticmethod(sparse_norms.scale_to_unit_variance)

    def _should_use_sparse(self, x: Objects, y: Objects) -> bool:
        """Implicit centering cancels for a nearly constant row, which is mostly nonzero."""
        is_mostly_zero = (2 * count_row_nonzeros(s).max() <= s.shape[1] for s in (x, y))
        return super()._should_use_sparse(x, y) and all(is_mostly_zero)


class Hamming(TableMetric):
    """The fraction of positions that differ, also between strings of one length."""

    name = "hamming"
    count_missing = False

    def __init__(self, count_missing: bool = False) -> None:
        self.count_missing = bool(count_missing)

    def _validate_objects(self, objects: Objects) -> Objects:
        table = as_table(objects, self.name)
        if objects.kind == "strings" and not self.count_missing:
            self._check_missing_calls(objects)
        return super()._validate_objects(table)

    @staticmethod
    def _check_missing_calls(objects: Objects) -> None:
        """Raise ``InputError`` for a nucleotide alignment with gaps or ambiguity codes."""
        if objects.lengths[0] < _MIN_ALIGNMENT_LENGTH:
            return
        codes = encode_bases(objects)
        if codes.min() == 0 and codes.any():
            index = int(codes.argmin())
            raise InputError(
                f"hamming would count the missing call {chr(objects.values[index, 0])!r} at "
                f"{objects.format_position(index)} as a difference; for a nucleotide alignment "
                "use the metric snp, or set the parameter count_missing"
            )

    def build_tile_function(self, kernels: PairKernels) -> TileFunction:
        unequal = build_reduction(kernels, Reduction(reductions.count_unequal))
        return lambda rows, columns: unequal(rows, columns) / kernels.x.values.shape[1]


class JensenShannon(TableMetric):
    """Always in float64: in float32, the two logarithms of close rows cancel to a few digits."""

    name = "jensenshannon"
    undefined_reason = "a row of zeros is no distribution"
    cell_seconds = 1.5e-9

    def _validate_objects(self, objects: Objects) -> Objects:
        check_nonnegative(objects := super()._validate_objects(objects), self.name)
        return objects

    def build_tile_function(self, kernels: PairKernels) -> TileFunction:
        xp, encoding = kernels.xp, Encoding(np.dtype(np.float64), reductions.normalize_l1)
        reduction = Reduction(reductions.add_divergence, reductions.halve_total)
        divergence = kernels.build_reduction(reduction, encoding)
        return lambda rows, columns: xp.sqrt(xp.maximum(divergence(rows, columns), 0))


class BrayCurtis(SparseTableMetric):
    """sum |a - b| / sum |a + b|. With no negative value, the rows' own sums give the divisor."""

    name = "braycurtis"
    undefined_reason = "both samples are empty, or they cancel"
    compares_abundances = True

    def _should_use_sparse(self, x: Objects, y: Objects) -> bool:
        return min(x.bounds[0], y.bounds[0]) >= 0 and super()._should_use_sparse(x, y)

    def _build_sparse_function(self, kernels: PairKernels) -> TileFunction:
        for objects in kernels.x, kernels.y:
            check_nonnegative(objects, "braycurtis between tables with different features")
        return kernels.build_overlap(kernels.x, kernels.y, Overlap("sum"), kernels.result_dtype)

    def _build_dense_function(self, kernels: PairKernels) -> TileFunction:
        if min(kernels.x.bounds[0], kernels.y.bounds[0]) >= 0:
            step, finish = reductions.add_difference, reductions.divide_by_sums
            return build_reduction(kernels, Reduction(step, finish, reductions.compute_totals))
        differences = build_reduction(kernels, Reduction(reductions.add_difference))
        sums = build_reduction(kernels, Reduction(reductions.add_sum))
        return lambda rows, columns: differences(rows, columns) / sums(rows, columns)


class Jaccard(SparseTableMetric):
    """The size of the symmetric difference over that of the union; 0 for two empty rows."""

    name = "jaccard"
    compares_abundances = True

    def _build_sparse_function(self, kernels: PairKernels) -> TileFunction:
        x, y = map(sparse_norms.mark_presence, (kernels.x, kernels.y))
        return kernels.build_overlap(x, y, Overlap("union"), kernels.result_dtype)

    def _build_dense_function(self, kernels: PairKernels) -> TileFunction:
        features = kernels.x.values.shape[1]
        count_dtype = np.dtype(np.float32 if features <= 1 << 24 else np.float64)
        encoding = Encoding(count_dtype, reductions.mark_nonzero_entries)
        unshared = kernels.build_reduction(Reduction(reductions.add_difference), encoding)
        counts = kernels.build_outer_sum(count_row_nonzeros, kernels.result_dtype)

        def compute_tile(rows: slice, columns: slice) -> Array:
            tile = unshared(rows, columns)
            return tile / kernels.xp.maximum((counts(rows, columns) + tile) / 2, 1)

        return compute_tile
