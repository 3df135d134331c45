"""Substitution matrices. The named ones are Biopython's."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_pe.arrays import as_array
from gpu_pe.errors import InputError

CODE_COUNT = 32  # code 0 is padding; a row of 32 scores is read by a warp with no bank conflict


@dataclass(frozen=True)
class Substitution:
    """Symmetric scores for pairs of letters. Calling it turns code points into codes from 1."""

    alphabet: str
    scores: tuple[tuple[float, ...], ...]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Case-insensitive. A letter outside the alphabet becomes 0."""
        codes = np.zeros(129, np.uint8)
        for letters in self.alphabet.lower(), self.alphabet:
            codes[list(letters.encode())] = range(1, len(letters) + 1)
        return codes[np.minimum(values, 128)]

    def build_table(self, padding: float, dtype: Any) -> np.ndarray:
        """Scores by code, in a square of ``CODE_COUNT`` rows."""
        table = np.full((CODE_COUNT, CODE_COUNT), padding, dtype)
        codes = slice(1, len(self.alphabet) + 1)
        table[codes, codes] = self.scores
        return table


def load_substitution(matrix: Any) -> Substitution:
    """From a name, a Biopython array, a data frame, or a dict of ``alphabet`` and ``scores``."""
    if isinstance(matrix, str):
        return _load_named_substitution(matrix.upper())
    if hasattr(matrix, "alphabet"):
        letters, scores = matrix.alphabet, np.asarray(matrix)
    elif hasattr(matrix, "iloc") and set(matrix.index) == set(matrix.columns):
        letters, scores = matrix.index, matrix[matrix.index]
    elif isinstance(matrix, Mapping) and set(matrix) == {"alphabet", "scores"}:
        letters, scores = matrix["alphabet"], matrix["scores"]
    else:
        raise InputError(
            "matrix must be a name such as 'BLOSUM62', a Biopython substitution matrix, a data "
            "frame with the letters on both axes, or a dict of 'alphabet' and 'scores'"
        )
    alphabet = "".join(map(str, letters)).upper()
    if not (
        alphabet.isascii() and 0 < len(set(alphabet)) == len(alphabet) == len(letters) < CODE_COUNT
    ):
        raise InputError(
            f"a substitution matrix needs 1 to {CODE_COUNT - 1} distinct single ASCII letters, "
            f"not {alphabet!r:.60}"
        )
    scores = as_array(scores, "substitution scores").astype(np.float64)
    if scores.shape != (len(alphabet),) * 2 or not np.isfinite(scores).all():
        raise InputError(f"{len(alphabet)} letters need a square of as many rows of finite scores")
    for i, j in np.argwhere(scores != scores.T)[:1]:
        raise InputError(
            f"substitution scores must be symmetric, but {alphabet[i]} with {alphabet[j]} scores "
            f"{scores[i, j]:g} and the reverse {scores[j, i]:g}"
        )
    return Substitution(alphabet, tuple(map(tuple, scores.tolist())))


@functools.cache
def _load_named_substitution(name: str) -> Substitution:
    from Bio.Align import substitution_matrices

    if name not in (names := substitution_matrices.load()):
        raise InputError(f"unknown substitution matrix {name!r}; choose from {', '.join(names)}")
    return load_substitution(substitution_matrices.load(name))
