"""Edit distance: the minimum number of insertions, deletions and substitutions."""

from gpu_pe.metrics.base import Metric, PairKernels, TileFunction


class Levenshtein(Metric):
    name = "levenshtein"
    reads_strings = True
    cell_seconds = 2e-11

    def build_tile_function(self, kernels: PairKernels) -> TileFunction:
        return kernels.build_levenshtein()
