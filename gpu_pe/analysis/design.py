"""A one-factor design on a matrix of distances, and its analysis of variance."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpu_pe.analysis.formula import build_indicators
from gpu_pe.analysis.squares import SquaredDistances
from gpu_pe.arrays import Array, to_host
from gpu_pe.backends import Backend
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.geometry.affine_products import map_panels


@dataclass(frozen=True, eq=False)
class GroupCodes:
    """The objects of one test, with host arrays of codes from 0."""

    groups: np.ndarray
    strata: np.ndarray
    subjects: np.ndarray | None

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.groups)

    @property
    def degrees_of_freedom(self) -> tuple[int, int]:
        return len(self.sizes) - 1, len(self.groups) - len(self.sizes)

    @functools.cached_property
    def is_stratified(self) -> bool:
        return len(np.unique(self.strata[self.sizes[self.groups] > 1])) > 1

    @functools.cached_property
    def dispersion_strata(self) -> np.ndarray:
        """``strata``, with a new one for each group of one object, which then never moves."""
        strata = np.where(self.sizes[self.groups] == 1, -1 - self.groups, self.strata)
        return np.unique(strata, return_inverse=True)[1]

    def compute_contrasts(self) -> tuple[np.ndarray, np.ndarray]:
        """The groups' indicators less their means in each stratum, and the effects' covariance."""
        strata, indicators = self.dispersion_strata, build_indicators(self.groups)
        cell_sizes = np.zeros((strata.max() + 1, len(self.sizes)))
        np.add.at(cell_sizes, (strata, self.groups), 1)
        contrasts = indicators - (cell_sizes / cell_sizes.sum(1, keepdims=True))[strata]
        return contrasts, np.linalg.pinv(contrasts.T @ contrasts, 1e-10, hermitian=True)

    def build_columns(self) -> np.ndarray:
        """The groups' indicators and, with strata, the objects' weights in each group's effect."""
        effects = [np.matmul(*self.compute_contrasts())] if self.is_stratified else []
        return np.hstack([build_indicators(self.groups), *effects])


@dataclass(frozen=True, eq=False)
class Design(GroupCodes, SquaredDistances):
    """The groups and the squared distances of one test."""

    first_product: np.ndarray | None
    """``column_products``, if the validation pass computed it."""

    @functools.cached_property
    def column_products(self) -> np.ndarray:
        """S times ``build_columns()``. At most one pass."""
        if self.first_product is not None:
            return self.first_product
        return self.multiply_squares(self.build_columns())

    @property
    def group_sums(self) -> np.ndarray:
        """(n, groups): the sum of S from each object to each group."""
        return self.column_products[:, : len(self.sizes)]

    def compute_within_squares(self, batch: Array, sizes: np.ndarray) -> np.ndarray:
        """The sum of squares within groups of ``sizes``, for each column of labels. One pass."""
        return np.sum(map_panels(self.source, _sum_panel, batch, sizes, self.scaling), axis=0)

    def compute_tie_tolerance(self, r_squared: np.ndarray) -> np.ndarray:
        """The largest difference that rounding causes between two equal values of R²."""
        n = len(self.groups)
        null_mean = (len(self.sizes) - 1) / (n - 1)
        sensitivity = np.minimum(abs(r_squared).clip(null_mean), np.sqrt((1 - r_squared).clip(0)))
        return 16 * self.input_epsilon * sensitivity + self.sum_epsilon


class Anova(NamedTuple):
    """The sums of squares between and within groups, and the p-value."""

    between: float
    within: float
    p_value: float
    degrees_of_freedom: tuple[int, int]

    @property
    def statistic(self) -> float:
        if not self.within:
            return math.inf if self.between else 0.0
        between_df, within_df = self.degrees_of_freedom
        return self.between / between_df / (self.within / within_df)

    @property
    def r_squared(self) -> float:
        return self.between / (self.between + self.within or math.inf)


def _sum_panel(
    backend: Backend,
    panel: Array,
    rows: slice,
    batch: Array,
    sizes: np.ndarray,
    scaling: DistanceScaling,
) -> np.ndarray:
    batch, weights = backend.asarray(batch), backend.asarray(1 / sizes)
    return to_host(backend.compute_within_totals(panel, batch, weights, scaling, rows.start))
