"""The arguments, pairwise comparisons and result that the group tests have in common."""

import itertools
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from gpu_pe.analysis.design import Anova, Design, GroupCodes
from gpu_pe.analysis.permutations import (
    PermutationScheme,
    adjust_holm,
    is_constant_within,
    parse_permutation_options,
)
from gpu_pe.analysis.squares import MAX_SHARED_COLUMNS, open_with_product
from gpu_pe.arrays import ceil_div
from gpu_pe.backends import Backend
from gpu_pe.backends.base import UNCHECKED_BYTES
from gpu_pe.errors import InputError
from gpu_pe.geometry.labels import (
    Grouping,
    align_labels,
    as_numbers,
    build_grouping,
    is_measurement,
)
from gpu_pe.progress import track_progress
from gpu_pe.sources.base import Source
from gpu_pe.sources.input import Input, Job
from gpu_pe.sources.resident import ResidentSource
from gpu_pe.sources.storage import create_store
from gpu_pe.sources.streamed import StreamedSource

_CPU_PAIRS_PER_SECOND = 3e10  # approximate; it only chooses the backend
_BYTES_PER_LABEL = 48  # of a batch: the labels, their sums and the temporary arrays
_MEDIAN_BYTES_PER_ENTRY = 40  # the centred matrix, its eigenvectors and their copies
MAX_PAIRWISE_GROUPS = 200


@dataclass(frozen=True)
class PairTest:
    """The test on two groups alone. Its numbers are NaN if both have one member."""

    groups: tuple[Any, Any]
    n: int
    statistic: float
    r_squared: float
    p_value: float
    adjusted_p_value: float
    """By Holm's method, over all the pairs."""


@dataclass(frozen=True, eq=False)
class GroupTest:
    """The result of a test.

    Attributes
    ----------
    statistic : float
        F. Infinite if nothing varies within groups, and 0 if nothing varies at all.
    p_value : float
        NaN if ``permutations`` is 0.
    r_squared : float
        The fraction of the sum of squares that lies between groups.
    between, within : float
        The sums of squares.
    degrees_of_freedom : (int, int)
        Between and within groups.
    permutation_scheme : str
        Such as "free" or "within strata".
    groups, sizes : tuple
        The distinct labels, sorted, and the number of objects with each.
    pairwise : tuple of PairTest
        Empty unless ``pairwise=True``.
    """

    statistic: float
    p_value: float
    r_squared: float
    between: float
    within: float
    degrees_of_freedom: tuple[int, int]
    permutations: int
    permutation_scheme: str
    groups: tuple[Any, ...]
    sizes: tuple[int, ...]
    pairwise: tuple[PairTest, ...]
    ids: tuple[str, ...] | None
    backend: str


type TestFunction = Callable[[Design, PermutationScheme, Callable[[int], None]], Anova]
"""Runs one test, and reports completed permutations to its last argument."""


class GroupTestContext:
    """Validated groups and permutations, on which any number of tests can run.

    ``center`` is that of PERMDISP, or None if only PERMANOVA runs. ``open_design`` validates the
    distances, and sets ``distances``.
    """

    def __init__(
        self,
        input_matrix: Input,
        groups: Any,
        permutations: Any,
        strata: Any,
        pairwise: bool,
        seed: int,
        subjects: Any = None,
        center: str | None = None,
    ) -> None:
        n, ids = input_matrix.n, input_matrix.ids
        scheme, strata, subjects = parse_permutation_options(
            n, ids, permutations, seed, strata, subjects
        )
        labels = align_labels(groups, n, ids, "groups")
        grouping = build_grouping(labels, ids, "groups")
        _check_groups(grouping, pairwise)
        if as_numbers(labels, ids, "groups") is not None and is_measurement(grouping.names, n):
            raise InputError(
                f"groups holds {len(grouping.names):,} different numbers for {n:,} objects: is it "
                "a continuous variable? Test it with a formula; for categories, convert it with "
                ".astype(str) or .astype('category')"
            )
        _check_blocks(grouping, strata, subjects)
        if pairwise and scheme.supplied is not None:
            raise InputError("pairwise tests cannot use an array of permutations of all objects")
        batch_size = scheme.max_batch_size
        if (limit := input_matrix.memory_limit) is not None:  # half of it is for panels
            batch_size = min(batch_size, max(16, limit // (2 * _BYTES_PER_LABEL * n)))
        self.scheme, self.center = replace(scheme, max_batch_size=batch_size), center
        self.names, self._input_matrix = grouping.names, input_matrix
        self._codes = GroupCodes(grouping.codes, strata, subjects)
        self._design: Design | None = None
        self._pairs = list(itertools.combinations(range(len(self.names)), 2)) if pairwise else []
        test_count, is_dense = 3 if len(self._pairs) > 1 else 1, center == "median"
        self.job = Job(
            f"testing groups of {n:,} objects",
            _BYTES_PER_LABEL * n * batch_size + is_dense * _MEDIAN_BYTES_PER_ENTRY * n * n,
            "use fewer objects" + is_dense * ", or centroids",
            passes=2 + test_count * ceil_div(scheme.count, batch_size),
            other_cpu_seconds=test_count * n * n * scheme.count / _CPU_PAIRS_PER_SECOND,
        )

    def open_design(self) -> Design:
        if self._design is None:
            self.distances, product = open_with_product(
                self._input_matrix, self.job, self._build_shared_columns
            )
            self._design = Design.from_distances(
                self.distances, first_product=product, **asdict(self._codes)
            )
        return self._design

    def _build_shared_columns(self, backend: Backend) -> np.ndarray | None:
        """None if no test needs their product: an exact batch includes the observed labels."""
        codes, group_count = self._codes, len(self.names)
        is_needed = (
            self.center == "centroid"
            or len(self._pairs) > 1
            or codes.subjects is not None
            or not self.scheme.count
            or backend.has_fast_quadratic_forms(len(codes.groups), group_count)
        )
        return codes.build_columns() if is_needed and group_count <= MAX_SHARED_COLUMNS else None

    def run_test(self, name: str, test: TestFunction) -> dict[str, Any]:
        """The fields of a ``GroupTest``."""
        pairs = self._pairs if len(self._pairs) > 1 else []  # two groups are their only pair
        design = self.open_design()
        with track_progress(name, self.scheme.count * (1 + len(pairs)), "permutations") as advance:
            anova = test(design, self.scheme, advance)
            pair_anovas = [self._test_pair(design, pair, test, advance) for pair in pairs]
        return {
            "statistic": anova.statistic,
            "p_value": anova.p_value,
            "r_squared": anova.r_squared,
            "between": anova.between * self.distances.unit,
            "within": anova.within * self.distances.unit,
            "degrees_of_freedom": anova.degrees_of_freedom,
            "permutations": self.scheme.count,
            "permutation_scheme": self.scheme.description,
            "groups": self.names,
            "sizes": tuple(design.sizes.tolist()),
            "pairwise": self._build_pair_tests(pair_anovas or [anova] * len(self._pairs)),
            "ids": self.distances.ids,
            "backend": self.distances.backend.name,
        }

    def _test_pair(
        self, design: Design, pair: tuple, test: TestFunction, advance: Callable[[int], None]
    ) -> Anova:
        rows, subjects = np.flatnonzero(np.isin(design.groups, pair)), design.subjects
        if len(rows) == 2:
            return Anova(math.nan, math.nan, math.nan, (1, 1))
        sums = design.group_sums[np.ix_(rows, pair)]
        means = sums.sum(1) / len(rows)
        strata = np.unique(design.strata[rows], return_inverse=True)[1]
        if subjects is not None:
            subjects = np.unique(subjects[rows], return_inverse=True)[1]
        subset = replace(
            design,
            source=self._take_objects(design.source, rows),
            groups=(design.groups[rows] == pair[1]).astype(np.int32),
            strata=strata,
            subjects=subjects,
            offsets=means - means.mean() / 2,
            total=float(means.sum()) / 2,
            first_product=None if strata.any() else sums,
        )
        return test(subset, self.scheme, advance)

    def _take_objects(self, source: Source, rows: np.ndarray) -> Source:
        """The distances among ``rows``: copied if memory allows, and otherwise streamed."""
        if isinstance(source, ResidentSource):
            size, backend = len(rows) ** 2 * source.dtype.itemsize, source.backend
            if self._input_matrix.memory_limit is not None or (
                size > UNCHECKED_BYTES and 2 * size > backend.get_available_bytes()
            ):
                streamed = StreamedSource(create_store(source.values), backend)
                streamed.panel_entries = source.panel_entries
                return streamed.take_submatrix(rows, rows)
        return source.take_submatrix(rows, rows)

    def _build_pair_tests(self, anovas: list[Anova]) -> tuple[PairTest, ...]:
        names, sizes = self.names, self._codes.sizes.tolist()
        adjusted = adjust_holm(np.array([anova.p_value for anova in anovas])).tolist()
        return tuple(
            PairTest(
                (names[a], names[b]), sizes[a] + sizes[b], t.statistic, t.r_squared, t.p_value, p
            )
            for (a, b), t, p in zip(self._pairs, anovas, adjusted, strict=True)
        )


def _check_groups(grouping: Grouping, pairwise: bool) -> None:
    count, n = len(grouping.names), len(grouping.codes)
    if count == 1:
        raise InputError(
            f"a test needs two groups or more, but every object is in {grouping.names[0]!r}"
        )
    if count == n:
        raise InputError(
            f"each of the {n:,} objects is in a group of its own, so nothing varies within groups; "
            "choose labels that objects share"
        )
    if pairwise and count > MAX_PAIRWISE_GROUPS:
        raise InputError(
            f"{count:,} groups make {math.comb(count, 2):,} pairs; pairwise tests take at most "
            f"{MAX_PAIRWISE_GROUPS} groups"
        )


def _check_blocks(grouping: Grouping, strata: np.ndarray, subjects: np.ndarray | None) -> None:
    if subjects is not None and not is_constant_within(grouping.codes, subjects):
        raise InputError(
            "a subject has objects in several groups, so permuting whole subjects cannot test the "
            "groups; pass the subjects as strata"
        )
    if is_constant_within(grouping.codes, strata):
        raise InputError(
            "every stratum lies within one group, so no permutation within strata can change the "
            "groups; strata are blocks that hold objects of several groups. To exchange whole "
            "blocks, pass them as subjects"
        )
