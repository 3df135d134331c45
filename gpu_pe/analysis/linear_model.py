"""Linear models of a distance matrix (McArdle and Anderson 2001), and their permutation tests.

With an orthonormal basis V of the design, every sum of squares is a weighted sum of the entries of
``V B V'``. So a permutation costs one product for each degree of freedom, and no n x n projection.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpu_pe.analysis.formula import Term
from gpu_pe.analysis.permutations import compute_p_values
from gpu_pe.analysis.squares import SquaredDistances
from gpu_pe.arrays import Array, to_host
from gpu_pe.errors import InputError

_ALIAS_TOLERANCE = 1e-7  # that of R's qr()
MIN_ESTIMATED_OBJECTS = 256  # with fewer, float32 products save less than a second pass costs


class Hypothesis(NamedTuple):
    """That a subspace of the design explains no more than a smaller one inside it."""

    name: str
    full: np.ndarray
    reduced: np.ndarray
    """This and ``full`` have orthonormal rows of coefficients on the model's basis."""

    @property
    def degrees_of_freedom(self) -> int:
        return len(self.full) - len(self.reduced)


@dataclass(frozen=True, eq=False)
class LinearModel:
    """Vectors are rows. Permutations reorder ``basis``, and leave ``fixed_basis`` in place."""

    fixed_basis: np.ndarray
    """Orthonormal: the intercept, then the conditions."""
    basis: np.ndarray
    """Orthonormal: the centred columns that are not aliased. They may overlap the conditions."""
    design_basis: np.ndarray
    """Orthonormal: the conditions, then what ``basis`` adds to them."""
    columns: dict[str, np.ndarray]
    """The columns of ``basis``, by name."""
    hypotheses: list[Hypothesis]
    """The whole model, then its terms."""

    @property
    def residual_degrees_of_freedom(self) -> int:
        return self.basis.shape[1] - len(self.basis) - len(self.fixed_basis)


def build_linear_model(terms: list[Term], conditions: list[Term], by: str) -> LinearModel:
    if by not in ("terms", "margin"):
        raise InputError(f"by must be 'terms' or 'margin', not {by!r}")
    n = len(terms[0].columns)
    intercept = np.full((1, n), n**-0.5)
    fixed_basis = np.vstack([intercept, extend_basis(intercept, _stack_columns(conditions, n))[0]])
    columns = _stack_columns(terms, n)
    partial_basis, kept = extend_basis(fixed_basis, columns)
    owners = np.repeat(np.arange(len(terms)), [len(term.column_names) for term in terms])
    if not len(kept):
        raise InputError("the formula's terms are constant or aliased with the conditions")
    if len(fixed_basis) + len(kept) >= n:
        raise InputError(
            f"with the term {terms[owners[kept[-1]]].name!r}, the model has as many parameters as "
            f"the {n:,} objects, which leaves no residual degrees of freedom; remove terms"
        )
    basis, identity = extend_basis(intercept, columns[kept])[0], np.eye(len(kept))
    hypotheses = [Hypothesis("Model", identity, identity[:0])]
    if by == "terms":
        bounds = itertools.pairwise(owners[kept].searchsorted(np.arange(len(terms) + 1)))
        for term, (start, stop) in zip(terms, bounds, strict=True):
            hypotheses.append(Hypothesis(term.name, identity[:stop], identity[:start]))
    else:
        to_coefficients = partial_basis.T @ np.linalg.inv(basis @ partial_basis.T)
        for index, term in enumerate(terms):
            if not any(term.variables < other.variables for other in terms):
                others = extend_basis(fixed_basis, columns[owners != index])[0]
                reduced = np.linalg.qr((others @ to_coefficients).T).Q.T
                hypotheses.append(Hypothesis(term.name, identity, reduced))
    names = [name for term in terms for name in term.column_names]
    bases = fixed_basis, basis, np.vstack([fixed_basis[1:], partial_basis])
    return LinearModel(*bases, {names[i]: columns[i] for i in kept}, hypotheses)


def _stack_columns(terms: list[Term], n: int) -> np.ndarray:
    """The terms' centred columns, as rows. A constant one becomes exactly zero."""
    rows = np.vstack([np.empty((0, n)), *(term.columns.T for term in terms)])
    rows = rows - rows[:, :1]
    return np.ascontiguousarray(rows - rows.mean(1, keepdims=True))


def extend_basis(
    basis: np.ndarray, rows: np.ndarray, tolerance: float = _ALIAS_TOLERANCE
) -> tuple[np.ndarray, np.ndarray]:
    """The orthonormal rows that ``rows`` add to ``basis``, and the index of each one's origin."""
    start, kept = len(basis), list[int]()
    extended = np.vstack([basis, np.empty((min(rows.shape), rows.shape[1]))])
    for index, row in enumerate(rows):
        previous, remainder = extended[: start + len(kept)], row
        for _ in range(2):
            remainder = remainder - previous @ remainder @ previous
        if (length := np.linalg.norm(remainder)) > tolerance * np.linalg.norm(row):
            extended[len(previous)] = remainder / length
            kept.append(index)
    return extended[start : start + len(kept)], np.array(kept, int)


def run_model_test(
    squares: SquaredDistances,
    model: LinearModel,
    batches: Iterable[Array],
    has_repeats: bool,
    advance: Callable[[int], None],
    product: np.ndarray | None,
) -> tuple[np.ndarray, float, np.ndarray]:
    """Each hypothesis's sum of squares, the residual one, and each p-value (NaN if aliased).

    ``batches`` hold row indices of the design, which ``has_repeats`` if they are no permutations.
    ``product`` is ``S @ model.design_basis.T``, if known; the observed design then takes no pass.

    Permutations are ranked by the angle whose tangent is the ratio of a hypothesis's sum of squares
    to the residual one. It increases with F and stays finite.
    """
    backend, n = squares.source.backend, squares.source.shape[0]
    all_df = np.array([hypothesis.degrees_of_freedom for hypothesis in model.hypotheses])
    hypotheses = list(itertools.compress(model.hypotheses, all_df))
    total, needs_refit = squares.total, has_repeats or len(model.fixed_basis) > 1

    def compute_forms(vectors: Array, is_observed: bool) -> np.ndarray:
        if product is None or not is_observed:
            return squares.compute_forms(vectors)
        rows = to_host(vectors[:, 0])
        form = rows @ product @ (model.design_basis @ rows.T)
        return (form + form.T)[None] / -4

    if len(model.fixed_basis) > 1:
        total -= np.trace(compute_forms(backend.asarray(model.fixed_basis[1:, None]), True)[0])
    basis, fixed_basis = backend.asarray(model.basis), backend.asarray(model.fixed_basis)
    noise, observed = squares.sum_epsilon * squares.total, np.zeros(len(all_df))

    def compute_angles(batch: Array, dtype: type = np.float64) -> tuple[np.ndarray, np.ndarray]:
        if needs_refit:
            vectors = basis.take(batch.T, axis=1)
            flat = vectors.reshape(-1, n)
            flat -= flat @ fixed_basis.T @ fixed_basis
            gram = to_host(vectors.transpose(1, 0, 2) @ vectors.transpose(1, 2, 0))
            vectors = vectors.astype(dtype, copy=False)
        else:
            vectors, gram = basis.astype(dtype).take(batch.T, axis=1), np.eye(len(basis))[None]
        forms = compute_forms(vectors, batch.shape[1] == 1)
        sums, gains = np.empty((2, len(hypotheses), len(forms)))
        for index, (_, full, reduced) in enumerate(hypotheses):
            weights = _invert_in_subspace(gram, full) - _invert_in_subspace(gram, reduced)
            sums[index], gains[index] = (weights * forms).sum((1, 2)), abs(weights).sum((1, 2))
        null_means = squares.total * all_df[all_df > 0, None] / (n - 1)
        errors = 16 * squares.input_epsilon * np.maximum(abs(sums), null_means) + noise
        if dtype is np.float64:
            observed[all_df > 0] = sums[:, 0]
        else:
            errors += gains * gram.max((1, 2)) * squares.bound_float32_error(forms)
        return _bound_angles(sums, errors, total - sums[0], errors[0])

    estimate = functools.partial(compute_angles, dtype=np.float32)
    p_values = np.full(len(all_df), math.nan)
    p_values[all_df > 0] = compute_p_values(
        batches, compute_angles, advance, estimate if n >= MIN_ESTIMATED_OBJECTS else None
    )
    residual = float(total - observed[0])
    return observed * (abs(observed) > noise), residual * (abs(residual) > noise), p_values


def _invert_in_subspace(gram: np.ndarray, subspace: np.ndarray) -> np.ndarray:
    """The weights on ``V B V'`` of the sum of squares that ``subspace @ V`` explains."""
    values, vectors = np.linalg.eigh(subspace @ gram @ subspace.T)
    vectors = subspace.T @ vectors
    # A permutation can alias a column, whose squared length was 1.
    return vectors / np.where(values > 1e-12, values, np.inf)[:, None] @ vectors.mT


def _bound_angles(
    y: np.ndarray, y_errors: np.ndarray, x: np.ndarray, x_errors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """``arctan2(y, x)``, and the most that the errors of y and x can change it."""
    radii = np.hypot(y, x)
    areas = radii * (radii - np.hypot(y_errors, x_errors))
    is_bounded = (areas > 0) & ((x > 0) | (abs(y) > y_errors))
    sines = (y_errors * abs(x) + x_errors * abs(y)) / np.where(is_bounded, areas, 1)
    return np.arctan2(y, x), np.where(is_bounded, np.arcsin(sines.clip(max=1)), 2 * np.pi)
