"""UniFrac (Lozupone and Knight 2005; Lozupone et al. 2007), as a sum of minima over branches."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pe.errors import InputError
from gpu_pe.ids import as_unique_ids, format_names
from gpu_pe.metrics import sparse
from gpu_pe.metrics.base import Overlap, PairKernels, TileFunction
from gpu_pe.metrics.objects import Objects, cache_per_objects
from gpu_pe.metrics.tables import TableMetric
from gpu_pe.metrics.transforms import check_abundances
from gpu_pe.metrics.tree import Tree, as_tree

_BRANCHES_PER_TIP = 4  # about the ratio of a sample's branches to its tips, for time estimates


@functools.lru_cache(maxsize=2)  # every panel of a table has the same feature names
def _find_tips(tree: Tree, names: tuple[str, ...]) -> np.ndarray:
    """The node index of each name, or -1."""
    return np.array([tree.tip_indices.get(name, -1) for name in names], np.int32)


@cache_per_objects
def _index_by_node(objects: Objects, tree: Tree) -> Objects:
    """The sparse table with one column for each node of the tree."""
    table, names = sparse.as_sparse(objects), objects.features or ()
    nodes = _find_tips(tree, names)
    missing = np.unique(table.feature_indices[nodes[table.feature_indices] < 0])
    if missing.size:
        raise InputError(
            f"the tree has no tip for {len(missing):,} of the {len(names):,} features: "
            f"{format_names([names[index] for index in missing])}; "
            f"its tips are {format_names(list(tree.tip_indices))}"
        )
    return sparse.map_features(table, nodes, len(tree.parents))


class UniFrac(TableMetric):
    """``taxa`` names the columns of a table that has no feature names."""

    reads_sparse = True
    undefined_reason = "all branches of both samples have length 0"
    overlap: Overlap
    is_weighted = True

    def __init__(self, tree: Any = None, taxa: Sequence[str] | None = None) -> None:
        self.tree = as_tree(tree)
        self.taxa = None if taxa is None else as_unique_ids(taxa, "taxa")

    def __repr__(self) -> str:
        return f"resolve_metric({self.name!r}, {{'tree': {self.tree}}})"

    @property
    def params(self) -> dict[str, Any]:
        return {"tree": self.tree.to_dict(), "taxa": self.taxa and list(self.taxa)}

    def estimate_pair_seconds(self, x: Objects, y: Objects) -> float:
        return _BRANCHES_PER_TIP * super().estimate_pair_seconds(x, y)

    def _validate_objects(self, objects: Objects) -> Objects:
        objects = super()._validate_objects(objects)
        if objects.features is None:
            if len(self.taxa or ()) != objects.shape[1]:
                raise InputError(
                    f"{self.name} matches features to tips by name; give a table with named "
                    f"columns, or its {objects.shape[1]:,} names in the parameter taxa"
                )
            objects = replace(objects, features=self.taxa)
        check_abundances(objects, self.name)
        _index_by_node(objects, self.tree)
        return objects

    def align_features(self, x: Objects, y: Objects) -> tuple[Objects, Objects]:
        """The tree aligns them, so the two tables may have different features."""
        return x, y

    def choose_layout(self, x: Objects, y: Objects) -> tuple[Objects, Objects]:
        return _index_by_node(x, self.tree), _index_by_node(y, self.tree)

    def build_tile_function(self, kernels: PairKernels) -> TileFunction:
        x, y = (
            kernels.compute_branch_table(objects, self.tree, self.is_weighted)
            for objects in (kernels.x, kernels.y)
        )
        return kernels.build_overlap(x, y, self.overlap, kernels.result_dtype)


class UnweightedUniFrac(UniFrac):
    """The branch length that leads to exactly one sample, over the length that leads to either."""

    name = "unweighted_unifrac"
    overlap = Overlap("union")
    is_weighted = False


class WeightedUniFrac(UniFrac):
    """The sum of each branch's length times the difference of the samples' fractions below it."""

    name = "weighted_unifrac"
    overlap = Overlap("one")


class WeightedNormalizedUniFrac(UniFrac):
    """Weighted UniFrac divided by the sum of the two samples' mean root-to-tip distances."""

    name = "weighted_normalized_unifrac"
    overlap = Overlap("sum")
