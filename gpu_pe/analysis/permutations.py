"""The permutation engine: batches of permuted labels, and the p-value of any statistic of them.

A batch is an (n, count) int32 array in the backend's memory. Its column 0 holds the observed
labels, so that they need no pass of their own. Permuting the labels ``arange(n)`` gives indices.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_pe.arrays import Array, to_host
from gpu_pe.backends import Backend
from gpu_pe.errors import InputError, check_count
from gpu_pe.geometry.labels import as_grouping

# Labels in a batch. On the CPU a batch should stay in the cache; a GPU needs more to be occupied.
_BATCH_ENTRIES = {"cpu": 1 << 18, "cuda": 1 << 24}

type Statistic = Callable[[Array], tuple[np.ndarray, np.ndarray]]
"""Maps a batch to values and their tolerances: host arrays of shape (count,) or (terms, count).
Larger values are more extreme, and one within the observed value's tolerance is a tie."""


@dataclass(frozen=True, eq=False)
class PermutationScheme:
    """``count`` seeded permutations, which are the same on every backend and in any batch size."""

    count: int
    seed: int
    max_batch_size: int
    description: str = "free"
    supplied: np.ndarray | None = None
    """(n, count): the caller's permutations, as the index of the label that each object gets."""

    def iterate_batches(
        self,
        backend: Backend,
        labels: np.ndarray,
        strata: np.ndarray,
        subjects: np.ndarray | None = None,
    ) -> Iterator[Array]:
        """Permutations of the host array ``labels`` within ``strata``. At least one batch.

        With ``subjects``, all of a subject's objects get the first label of another subject.
        """
        step = min(self.max_batch_size, choose_batch_size(len(labels), backend.name)) - 1
        if subjects is not None:
            first_members = np.unique(subjects, return_index=True)[1]
            labels, strata = labels[first_members], strata[first_members]
        key = int(np.random.SeedSequence(self.seed).generate_state(1, np.uint64)[0])
        order = strata.argsort(kind="stable")
        starts = strata[order].searchsorted(strata[order])
        labels, order, starts = backend.asarray(np.array([labels, order, starts], np.int32))
        for first in range(0, max(self.count, 1), max(step, 1)):
            count = min(step, self.count - first)
            batch = backend.xp.empty((len(labels), 1 + count), np.int32)
            batch[:, 0] = labels
            if self.supplied is not None:
                batch[:, 1:] = labels[backend.asarray(self.supplied[:, first : first + count])]
            elif count:
                batch[:, 1:] = backend.shuffle_labels(labels, order, starts, key, first, count)
            yield batch if subjects is None else batch[backend.asarray(subjects)]


def parse_permutation_options(
    n: int,
    ids: Sequence[str] | None,
    permutations: Any,
    seed: int,
    strata: Any = None,
    subjects: Any = None,
) -> tuple[PermutationScheme, np.ndarray, np.ndarray | None]:
    """The scheme, the objects' stratum codes, and their subject codes if there are subjects."""
    seed, stratum_codes = check_count(seed, "seed", 0), np.zeros(n, np.int32)
    subject_codes, supplied, phrases = None, None, []
    if subjects is not None:
        codes = as_grouping(subjects, n, ids, "subjects").codes
        # Numbered by first appearance, so that the permutations do not depend on the labels' type.
        subject_codes = np.unique(codes, return_index=True)[1].argsort().argsort()[codes]
        phrases.append("whole subjects")
    if strata is not None:
        stratum_codes = as_grouping(strata, n, ids, "strata").codes
        phrases.append("within strata")
    if subject_codes is not None and not is_constant_within(stratum_codes, subject_codes):
        raise InputError("a subject lies in several strata, so it cannot be permuted whole")
    if isinstance(permutations, list | tuple) or getattr(permutations, "shape", None):
        if phrases:
            raise InputError("an array of permutations cannot be combined with strata or subjects")
        supplied, phrases = _invert_permutations(permutations, n), ["supplied"]
    count = check_count(permutations, "permutations", 0) if supplied is None else supplied.shape[1]
    batch_size, description = min(choose_batch_size(n, "cuda"), count + 1), " ".join(phrases)
    scheme = PermutationScheme(count, seed, batch_size, description or "free", supplied)
    return scheme, stratum_codes, subject_codes


def _invert_permutations(permutations: Any, n: int) -> np.ndarray:
    """A row p reorders the distances to ``D[p][:, p]``, so its inverse reorders the labels."""
    rows = np.asarray(to_host(permutations))
    if rows.ndim != 2 or rows.shape[1] != n or rows.dtype.kind not in "iu":
        raise InputError(
            f"permutations must be a count or a (count, {n}) array of integers, not an array of "
            f"{rows.dtype} with shape {rows.shape}"
        )
    inverses = rows.argsort(axis=1)
    is_valid = (np.take_along_axis(rows, inverses, 1) == np.arange(n)).all(1)
    if not is_valid.all():
        raise InputError(
            f"row {is_valid.argmin()} of permutations (counted from 0) must hold each index from 0 "
            f"to {n - 1} once; subtract 1 from R's indices"
        )
    return inverses.T.astype(np.int32)


def is_constant_within(values: np.ndarray, blocks: np.ndarray) -> bool:
    """Whether objects with the same code in ``blocks`` have equal rows of ``values``."""
    return np.array_equal(values, values[np.unique(blocks, return_index=True)[1][blocks]])


def choose_batch_size(n: int, backend_name: str) -> int:
    """The number of columns in a batch of n labels."""
    # An odd number of whole registers: with a power of two, rows would share their cache sets.
    return min(1008, max(336, _BATCH_ENTRIES[backend_name] // n // 32 * 32 + 16))


def compute_p_values(
    batches: Iterable[Array],
    statistic: Statistic,
    advance: Callable[[int], None],
    estimate: Statistic | None = None,
) -> np.ndarray:
    """For each term, (1 + permutations at least as extreme) / (1 + permutations), or else NaN.

    ``estimate`` is a cheaper ``statistic`` whose tolerances also bound its error. Only the columns
    that it cannot rank against the observed one go to ``statistic``, so the result is the same.
    The first batch's column 0 always does.
    """
    extreme_counts, permutation_count = np.zeros((), int), 0
    for index, batch in enumerate(batches):
        count = batch.shape[1] - 1
        if estimate is not None and count:
            values, errors = estimate(batch)
            differences = values - values[..., :1]
            is_ranked = np.atleast_2d(abs(differences) > errors + errors[..., :1]).all(0)
            extreme_counts = extreme_counts + (differences[..., is_ranked] > 0).sum(-1)
            batch = batch.take(np.flatnonzero(~is_ranked), axis=1)
        if index == 0 or batch.shape[1] > 1:
            values, tolerances = statistic(batch)
            threshold = values[..., :1] - tolerances[..., :1]
            extreme_counts = extreme_counts + (values[..., 1:] >= threshold).sum(-1)
        permutation_count += count
        advance(count)
    return (1 + extreme_counts) / (1 + permutation_count if permutation_count else np.nan)


def adjust_holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's step-down adjustment. A NaN stays, and does not count as a test.

    Examples
    --------
    >>> adjust_holm(np.array([0.04, np.nan, 0.01, 0.03])).tolist()
    [0.06, nan, 0.03, 0.06]
    """
    order = p_values.argsort(kind="stable")[: np.isfinite(p_values).sum()]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)
