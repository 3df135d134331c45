"""Sequence alignment with affine gaps (Gotoh 1982). Scores k give d^2 = k_aa + k_bb - 2 k_ab."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from gpu_pe.arrays import Array
from gpu_pe.errors import InputError
from gpu_pe.metrics.base import Metric, PairKernels, TileFunction
from gpu_pe.metrics.objects import Objects
from gpu_pe.metrics.operations import as_unsigned, cast_like, maximum, register_formula
from gpu_pe.metrics.packing import check_values, decode_strings
from gpu_pe.metrics.substitution import Substitution, load_substitution

_INT16_MIN_SCORE = -16_000  # represents -inf; twice this value still fits in int16


@dataclass(frozen=True)
class Scoring:
    """A gap of k letters costs ``opening + (k - 1) * extension``."""

    substitution: Substitution
    opening: float
    extension: float
    local: bool

    def choose_exact_dtype(self, x: Objects, y: Objects) -> np.dtype:
        """The narrowest of int16, float32 and float64 that holds every cell of these pairs."""
        scores = np.ravel(self.substitution.scores)
        numbers = np.append(scores, [self.opening, self.extension])
        n, m = int(x.lengths.max()), int(y.lengths.max())
        gaps = 3 * self.opening + (32 if self.local else 32 + n + m) * self.extension
        max_score, max_penalty = scores.max() * min(n, m), gaps + abs(scores).max()
        if not (numbers % 1).any() and max(max_score / 2, max_penalty) < -_INT16_MIN_SCORE:
            return np.dtype(np.int16)
        is_exact = not (8 * numbers % 1).any() and 8 * max(max_score, max_penalty) < 1 << 24
        return np.dtype(np.float32 if is_exact else np.float64)

    def build_table(self, dtype: np.dtype) -> np.ndarray:
        """Flat scores by code. The first, for padding, is below every cell value."""
        padding = _INT16_MIN_SCORE if dtype.kind == "i" else -np.inf
        return self.substitution.build_table(padding, dtype).ravel()

    def __call__(self, objects: Objects) -> np.ndarray:
        """Each sequence's score with itself.

        The ungapped alignment is optimal if every letter has a self-score of at least 0, and no
        pair scores above the mean of its self-scores. Biopython aligns the other sequences.
        """
        scores = self.substitution.build_table(0, np.float64)
        codes, starts = self.substitution(objects.values)[:, 0], objects.offsets[:-1]
        self_scores = scores.diagonal()
        exceeds_mean = (2 * scores > self_scores + self_scores[:, None]) & (self_scores >= 0)
        needs_aligner = (self_scores < 0) | exceeds_mean.any(axis=1)
        totals = np.add.reduceat(self_scores[codes], starts)
        indices = np.flatnonzero(np.logical_or.reduceat(needs_aligner[codes], starts))
        if indices.size:
            from Bio.Align import PairwiseAligner, substitution_matrices

            aligner = PairwiseAligner(
                mode="local" if self.local else "global",
                substitution_matrix=substitution_matrices.Array(
                    self.substitution.alphabet, 2, np.array(self.substitution.scores)
                ),
                open_gap_score=-self.opening,
                extend_gap_score=-self.extension,
            )
            texts = map(str.upper, decode_strings(objects.take(indices)))
            totals[indices] = [aligner.score(text, text) for text in texts]
        return totals


class Alignment(Metric):
    reads_strings = True
    undefined_reason = "they score more with each other than, on average, with themselves"
    cell_seconds = 5e-11
    local: bool

    def __init__(
        self, matrix: Any = "BLOSUM62", gap_open: float = 11, gap_extend: float = 1
    ) -> None:
        is_numeric = isinstance(gap_open, Real) and isinstance(gap_extend, Real)
        if not (is_numeric and 0 <= gap_extend <= gap_open < math.inf):
            raise InputError(
                "gaps are costs with 0 <= gap_extend <= gap_open, but "
                f"gap_open is {gap_open!r} and gap_extend is {gap_extend!r}"
            )
        self.matrix_name = matrix.upper() if isinstance(matrix, str) else None
        substitution = load_substitution(matrix)
        self.scoring = Scoring(substitution, float(gap_open), float(gap_extend), self.local)

    @property
    def params(self) -> dict[str, Any]:
        substitution = self.scoring.substitution
        matrix = {"alphabet": substitution.alphabet, "scores": list(map(list, substitution.scores))}
        return {
            "matrix": self.matrix_name or matrix,
            "gap_open": self.scoring.opening,
            "gap_extend": self.scoring.extension,
        }

    def _validate_objects(self, objects: Objects) -> Objects:
        check_values(super()._validate_objects(objects))
        codes = self.scoring.substitution(objects.values)
        if not codes.all():
            index = int(codes.argmin())
            raise InputError(
                f"the letter {chr(objects.values[index, 0])!r} at "
                f"{objects.format_position(index)} is not in the substitution matrix, "
                f"which has {self.scoring.substitution.alphabet}"
            )
        return objects

    def build_tile_function(self, kernels: PairKernels) -> TileFunction:
        xp, dtype = kernels.xp, self.scoring.choose_exact_dtype(kernels.x, kernels.y)
        scores = kernels.build_alignment(self.scoring, dtype)
        sum_self_scores = kernels.build_outer_sum(self.scoring, np.dtype(np.float64))

        def compute_tile(rows: slice, columns: slice) -> Array:
            self_scores = sum_self_scores(rows, columns)
            squared = self_scores - 2 * scores(rows, columns).astype(np.float64)
            return xp.sqrt(xp.where(abs(squared) <= 1e-12 * abs(self_scores), 0, squared))

        return compute_tile


class GlobalAlignment(Alignment):
    """Needleman-Wunsch. Gaps at the ends cost as much as others."""

    name = "global_alignment"
    local = False


class LocalAlignment(Alignment):
    """Smith-Waterman."""

    name = "local_alignment"
    local = True


@register_formula
def _compute_border_score(index: int, opening: Any, extension: Any, local: bool) -> Any:
    """The score of the letters up to ``index`` against an empty sequence."""
    zero = cast_like(opening, 0)
    return zero if local or index < 0 else zero - opening - cast_like(zero, index) * extension


@register_formula
def compute_alignment(
    pair: Any, scoring: Any, edge: Any, gaps: Any, registers: Any, local: bool
) -> None:
    """Set ``edge[c]`` to the score of ``a`` with a ``b`` that has c letters before its padding.

    Uses strips and prefetching like ``compute_dtw``; ``gaps`` is the edge of the paths that
    end in a gap. Letters i and j score ``table[a[i] * stride + b[j]]``.
    """
    a, n, b, m = pair
    table, stride, opening, extension = scoring
    x, left, horizontal_gaps = registers
    height, zero, min_score = len(x), cast_like(opening, 0), table[0]
    best = zero
    for c in range(m):
        edge[c + 1], gaps[c] = _compute_border_score(c, opening, extension, local), min_score
    for top in range(-(-n % height), n, height):
        for r in range(height):
            x[r] = int(a[top + r]) * stride if top + r >= 0 else 0
            left[r] = _compute_border_score(top + r, opening, extension, local)
            horizontal_gaps[r] = min_score
        corner = _compute_border_score(top - 1, opening, extension, local)
        prefetched = b[0], edge[1], gaps[0]
        for c in range(m):
            letter, up, vertical_gap = prefetched
            prefetched = b[as_unsigned(c + 1)], edge[as_unsigned(c + 2)], gaps[as_unsigned(c + 1)]
            diagonal, corner = corner, up
            for r in range(height):
                horizontal_gaps[r] = maximum(horizontal_gaps[r] - extension, left[r] - opening)
                vertical_gap = maximum(vertical_gap - extension, up - opening)
                matched = diagonal + table[x[r] + letter]
                if local:
                    matched = maximum(matched, zero)
                    best = maximum(best, matched)
                up = maximum(maximum(matched, horizontal_gaps[r]), vertical_gap)
                diagonal, left[r] = left[r], up
            edge[as_unsigned(c + 1)], gaps[as_unsigned(c)] = up, vertical_gap
    if local:
        for c in range(m):
            edge[c + 1] = best
