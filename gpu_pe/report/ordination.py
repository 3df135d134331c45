"""The coordinates and axis labels that the plots draw, of an embedding or of a dbRDA."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_pe.analysis.diagnosis.result import format_percent
from gpu_pe.arrays import Array, to_host
from gpu_pe.errors import InputError
from gpu_pe.geometry.embedding import Embedding
from gpu_pe.geometry.projection import Projection

if TYPE_CHECKING:
    from gpu_pe.analysis.dbrda import Dbrda


@dataclass(frozen=True, eq=False)
class Ordination:
    """n objects on k axes. ``biplot`` maps a dbRDA's variables to their (k,) scores."""

    coordinates: Array
    ids: tuple[str, ...] | None
    axis_labels: list[str]
    is_negative: list[bool]
    biplot: dict[str, np.ndarray]

    def resolve_axes(self, axes: Sequence[int] | None) -> list[int]:
        """The column indices of one or two axis numbers, which count from 1."""
        k = len(self.axis_labels)
        axes = list(range(1, min(k, 2) + 1) if axes is None else axes)
        if len(axes) > 2 or not all(isinstance(a, int | np.integer) and 1 <= a <= k for a in axes):
            raise InputError(f"axes must be one or two numbers from 1 to {k}, not {axes}")
        return [number - 1 for number in axes]


def as_ordination(result: "Embedding | Dbrda") -> Ordination:
    eigenvalues, coordinates = to_host(result.eigenvalues), result.coordinates
    if isinstance(result, Embedding):
        names, biplot = [f"Axis {index + 1}" for index in range(len(eigenvalues))], {}
        fractions, denominator = result.proportions.values, result.proportions.denominator
    else:
        count = len(result.unconstrained_eigenvalues)
        names = [*result.biplot.columns, *(f"MDS{index + 1}" for index in range(count))]
        eigenvalues = np.concatenate([eigenvalues, result.unconstrained_eigenvalues])
        coordinates = np.hstack([to_host(coordinates), to_host(result.unconstrained_coordinates)])
        scores = np.pad(result.biplot.to_numpy(), ((0, 0), (0, count)))  # orthogonal to residuals
        biplot = dict(zip(result.biplot.index, scores, strict=True))
        fractions = eigenvalues / result.inertia.loc["Total", "sum_of_squares"]
        denominator = "the total inertia"
    is_negative = (eigenvalues < 0).tolist()
    labels = [
        f"{names[index]}{', negative' * is_negative[index]} "
        f"({format_percent(fraction)} of {denominator})"
        for index, fraction in enumerate(fractions)
    ]
    return Ordination(coordinates, result.ids, labels, is_negative, biplot)


def check_projection(projected: Projection, result: Any) -> None:
    if projected.axis_names != getattr(result, "axis_names", None):
        raise InputError("projected must be the result of this embedding's project method")
