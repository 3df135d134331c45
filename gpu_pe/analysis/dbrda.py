"""Distance-based redundancy analysis (McArdle and Anderson 2001), with its negative axes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np

from gpu_pe.analysis.models import ModelContext, ModelTest
from gpu_pe.arrays import Array, to_host
from gpu_pe.geometry.commonality import CenteredOperator
from gpu_pe.solvers.base import compute_orientation
from gpu_pe.sources.distances import Distances
from gpu_pe.sources.input import SourceOptions, as_input

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Dbrda(ModelTest):
    """A ``ModelTest`` with the k constrained axes and m unconstrained ones. All arrays are float64.

    Attributes
    ----------
    eigenvalues : (k,) host array
        Signed and descending. Their sum is the constrained inertia.
    coordinates : (n, k) array
        The site scores: each object projected on the axes, after the conditions are removed.
    fitted_coordinates : (n, k) array
        The scores that the model predicts. A column's sum of squares is its eigenvalue's magnitude.
    unconstrained_eigenvalues : (m,) host array
        Of the residuals: signed, by descending magnitude.
    unconstrained_coordinates : (n, m) array
        The residuals' principal coordinates.
    biplot : pandas.DataFrame
        The correlation of each column of the design with each axis of ``fitted_coordinates``.
    inertia : pandas.DataFrame
        The ``degrees_of_freedom``, ``sum_of_squares`` and ``r_squared`` of "Conditional",
        "Constrained", "Unconstrained" and "Total".
    """

    eigenvalues: np.ndarray
    coordinates: Array
    fitted_coordinates: Array
    unconstrained_eigenvalues: np.ndarray
    unconstrained_coordinates: Array
    biplot: "pd.DataFrame"
    inertia: "pd.DataFrame"


def fit_dbrda(
    distances: Any,
    formula: str,
    data: Any,
    condition: str | None = None,
    *,
    n_unconstrained: int = 2,
    by: Literal["terms", "margin"] = "terms",
    permutations: Any = 999,
    strata: Any = None,
    subjects: Any = None,
    seed: int = 0,
    **options: Unpack[SourceOptions],
) -> Dbrda:
    """Ordinate the variation that a formula explains, and test its terms.

    ``condition`` is a second formula, whose effects are removed first. At most
    ``n_unconstrained`` axes of the residuals are computed. The other arguments are those of
    ``permanova``.

    Examples
    --------
    >>> x = np.array([0, 1, 2, 6, 7, 8])
    >>> result = fit_dbrda(abs(x[:, None] - x), "site", {"site": list("aaabbb")})
    >>> result.eigenvalues.round(9).tolist(), abs(result.coordinates[:3, 0]).round(9).tolist()
    ([54.0], [4.0, 3.0, 2.0])
    """
    arguments = formula, data, condition, by, permutations, strata, subjects, seed, n_unconstrained
    return run_dbrda(ModelContext(as_input(distances, **options), *arguments))


def run_dbrda(context: ModelContext) -> Dbrda:
    import pandas as pd

    fields = context.run_test("dbRDA")
    model, squares, distances = context.model, context.squares, context.distances
    rank, shared = len(model.basis), context.first_product
    basis = model.design_basis[-rank:].T
    products = (squares.multiply_squares(basis) if shared is None else shared[:, -rank:]) / -2
    products -= model.fixed_basis.T @ (model.fixed_basis @ products)
    eigenvalues, vectors = np.linalg.eigh(basis.T @ products)
    noise = 4 * squares.input_epsilon * squares.max_norm + squares.sum_epsilon * squares.total
    kept = np.flatnonzero(abs(eigenvalues) > noise)[::-1]
    eigenvalues, vectors = eigenvalues[kept], vectors[:, kept]

    columns = np.array(list(model.columns.values()))
    biplot = columns @ basis @ vectors / np.linalg.norm(columns, axis=1, keepdims=True)
    # Each axis points along the column that it correlates with most.
    signs = np.sign(biplot[abs(biplot).round(9).argmax(0), np.arange(len(kept))])
    vectors = vectors * signs * np.sqrt(abs(eigenvalues) * distances.unit)
    inertia = {
        "degrees_of_freedom": [
            len(model.fixed_basis) - 1,
            *fields["degrees_of_freedom"],
            distances.n - 1,
        ],
        "sum_of_squares": context.inertia,
        "r_squared": context.inertia / context.inertia[-1],
    }
    axis_names = [f"dbRDA{index + 1}" for index in range(len(kept))]
    residual_values, residual_axes = _find_unconstrained_axes(context)
    return Dbrda(
        **fields,
        eigenvalues=eigenvalues * distances.unit,
        coordinates=distances.convert_output(products @ vectors / eigenvalues),
        fitted_coordinates=distances.convert_output(basis @ vectors),
        unconstrained_eigenvalues=residual_values,
        unconstrained_coordinates=distances.convert_output(residual_axes),
        biplot=pd.DataFrame(biplot * signs, list(model.columns), axis_names),
        inertia=pd.DataFrame(inertia, ["Conditional", "Constrained", "Unconstrained", "Total"]),
    )


def _find_unconstrained_axes(context: ModelContext) -> tuple[np.ndarray, np.ndarray]:
    """The non-zero eigenvalues of the residuals, and their (n, m) coordinates."""
    distances, solver = context.distances, context.solver
    if solver is None:
        return np.empty(0), np.empty((distances.n, 0))
    operator = _ResidualOperator(distances, context.model.design_basis)
    eigenpairs = solver.find_eigenpairs(operator, "magnitude")
    is_kept = abs(eigenpairs.values) > operator.compute_tolerances(solver.is_dense, np.float64)[0]
    values = eigenpairs.values[is_kept] * distances.unit
    vectors = to_host(eigenpairs.vectors)[is_kept].astype(np.float64)
    return values, (vectors * compute_orientation(vectors)).T * np.sqrt(abs(values))


class _ResidualOperator(CenteredOperator):
    """R B R, where R is the identity less the projection on the orthonormal rows of ``basis``."""

    def __init__(self, distances: Distances, basis: np.ndarray) -> None:
        super().__init__(distances)
        self._basis = self.backend.asarray(basis)

    def build_matrix(self, dtype: Any = np.float64, unit: float = 1.0) -> Array:
        matrix = super().build_matrix(dtype, unit)
        for side in matrix, matrix.T:
            self._remove_basis(side)
        return matrix

    def multiply(self, block: Array) -> Array:
        return self._remove_basis(super().multiply(self._remove_basis(block.copy())))

    def _remove_basis(self, rows: Array) -> Array:
        """``rows @ R``, in place."""
        basis = self._basis.astype(rows.dtype, copy=False)
        rows -= rows @ basis.T @ basis
        return rows
