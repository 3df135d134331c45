"""The arguments and the result that the tests of a formula have in common."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_pe.analysis.design import Anova
from gpu_pe.analysis.formula import Term, build_terms, get_column
from gpu_pe.analysis.linear_model import build_linear_model, run_model_test
from gpu_pe.analysis.permutations import is_constant_within, parse_permutation_options
from gpu_pe.analysis.squares import MAX_SHARED_COLUMNS, SquaredDistances, open_with_product
from gpu_pe.arrays import ceil_div
from gpu_pe.errors import InputError, check_count
from gpu_pe.geometry.spectrum import Solver
from gpu_pe.progress import track_progress
from gpu_pe.sources.input import Input, Job

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = "degrees_of_freedom", "sum_of_squares", "r_squared", "statistic", "p_value"
_CPU_PRODUCTS_PER_SECOND = 1e11  # approximate; it only chooses the backend
_BYTES_PER_ENTRY = 40  # of a batch's vectors: their copies, products and forms


@dataclass(frozen=True, eq=False)
class ModelTest:
    """The permutation test of a formula. Sums of squares, F and R² can be negative.

    Attributes
    ----------
    table : pandas.DataFrame
        A row for each tested term, then "Residual" and "Total". The columns are
        ``degrees_of_freedom``, ``sum_of_squares``, ``r_squared``, ``statistic`` and ``p_value``.
        A term that is wholly aliased has 0 degrees of freedom, and NaN for F and p. One that is
        constant within each stratum has NaN for p, since no permutation moves it.
    statistic, p_value, r_squared, degrees_of_freedom
        Of all the terms together. The last is a pair: the model's and the residual.
    adjusted_r_squared : float
        By Ezekiel's formula. With conditions, the increase over their own.
    permutation_scheme : str
        Such as "free" or "within strata".
    """

    table: "pd.DataFrame"
    statistic: float
    p_value: float
    r_squared: float
    adjusted_r_squared: float
    degrees_of_freedom: tuple[int, int]
    by: str
    permutations: int
    permutation_scheme: str
    ids: tuple[str, ...] | None
    backend: str


class ModelContext:
    """A validated model and permutation scheme. No distance is read before ``run_test``.

    ``solver`` finds the ``n_unconstrained`` axes of a dbRDA, and is None if there are none.
    """

    def __init__(
        self,
        input_matrix: Input,
        formula: str,
        data: Any,
        condition: str | None,
        by: str,
        permutations: Any,
        strata: Any,
        subjects: Any,
        seed: int,
        n_unconstrained: int = 0,
    ) -> None:
        n, ids = input_matrix.n, input_matrix.ids
        terms = build_terms(formula, data, n, ids)
        conditions = [] if condition is None else build_terms(condition, data, n, ids)
        self.model = build_linear_model(terms, conditions, by)
        self.covariates = [term.name for term in terms + conditions if term.is_covariate]
        blocks = (get_column(data, x) if isinstance(x, str) else x for x in (strata, subjects))
        scheme, self._strata, self._subjects = parse_permutation_options(
            n, ids, permutations, seed, *blocks
        )
        self.unpermuted_terms = _find_unpermuted_terms(terms, self._strata)
        _check_subjects(terms, self._subjects)
        rank, vector_count = len(self.model.basis), min(max((1 << 27) // n, 1024), 8192)
        if (limit := input_matrix.memory_limit) is not None:  # half of it is for panels
            vector_count = min(vector_count, limit // (2 * _BYTES_PER_ENTRY * n))
        batch_size = min(max(2, vector_count // rank), scheme.count + 1, scheme.max_batch_size)
        self._scheme = replace(scheme, max_batch_size=batch_size)
        self._input_matrix, self._by = input_matrix, by
        self.job = Job(
            f"testing a model of {n:,} objects",
            _BYTES_PER_ENTRY * n * rank * batch_size,
            "use fewer objects or terms",
            passes=3 + 2 * ceil_div(scheme.count, batch_size),
            other_cpu_seconds=n * n * rank * scheme.count / _CPU_PRODUCTS_PER_SECOND,
        )
        self.solver: Solver | None = None
        if axis_count := check_count(n_unconstrained, "n_unconstrained", 0):
            axis_count = min(axis_count, self.model.residual_degrees_of_freedom)
            solver = Solver(n, axis_count, input_matrix.dtype)
            job, passes = self.job, self.job.passes + solver.job.passes
            if solver.job.workspace_bytes > job.workspace_bytes:
                job = replace(solver.job, remediation_hint="ask for fewer unconstrained axes")
            self.job = replace(job, passes=passes, other_cpu_seconds=self.job.other_cpu_seconds)
            self.solver = solver.apply_budget(input_matrix, self.job)

    def run_test(self, name: str) -> dict[str, Any]:
        """The fields of a ``ModelTest``.

        Sets ``distances``, ``squares``, ``inertia`` and ``first_product``, which is
        ``S @ model.design_basis.T`` if the validation pass computed it.
        """
        import pandas as pd

        model = self.model
        columns = model.design_basis.T if len(model.design_basis) <= MAX_SHARED_COLUMNS else None
        distances, product = open_with_product(self._input_matrix, self.job, lambda _: columns)
        self.distances, self.first_product = distances, product
        self.squares = squares = SquaredDistances.from_distances(distances)
        n, total = distances.n, squares.total
        batches = self._scheme.iterate_batches(
            distances.backend, np.arange(n), self._strata, self._subjects
        )
        with track_progress(name, self._scheme.count, "permutations") as advance:
            sums, residual, p_values = run_model_test(
                squares, model, batches, self._subjects is not None, advance, product
            )
        residual_df = model.residual_degrees_of_freedom
        rows = []
        for hypothesis, between, p_value in zip(
            model.hypotheses, sums.tolist(), p_values, strict=True
        ):
            df = hypothesis.degrees_of_freedom
            f = Anova(between, residual, p_value, (df, residual_df)).statistic if df else math.nan
            rows.append((hypothesis.name, df, between, between / total, f, float(p_value)))
        _, rank, explained, r_squared, statistic, p_value = rows.pop(0)
        rows.append(("Residual", residual_df, residual, residual / total, math.nan, math.nan))
        rows.append(("Total", n - 1, total, 1.0, math.nan, math.nan))
        table = pd.DataFrame(rows, columns=["term", *_COLUMNS]).set_index("term")
        table["sum_of_squares"] *= distances.unit
        table.loc[table.index.isin(self.unpermuted_terms), "p_value"] = math.nan
        conditional = total - explained - residual if len(model.fixed_basis) > 1 else 0.0
        self.inertia = np.array([conditional, explained, residual, total]) * distances.unit
        variance_drop = (explained + residual) / (rank + residual_df) - residual / residual_df
        return {
            "table": table,
            "statistic": statistic,
            "p_value": p_value,
            "r_squared": r_squared,
            "adjusted_r_squared": variance_drop * (n - 1) / total,
            "degrees_of_freedom": (rank, residual_df),
            "by": self._by,
            "permutations": self._scheme.count,
            "permutation_scheme": self._scheme.description,
            "ids": distances.ids,
            "backend": distances.backend.name,
        }


def _find_unpermuted_terms(terms: list[Term], strata: np.ndarray) -> list[str]:
    """Those that are constant within each stratum. Their F changes only through the other terms."""
    names = [term.name for term in terms if is_constant_within(term.columns, strata)]
    if len(names) == len(terms):
        raise InputError(
            "every term is constant within each stratum, so no permutation within strata can "
            "change the design; to exchange whole blocks, pass them as subjects"
        )
    return names


def _check_subjects(terms: list[Term], subjects: np.ndarray | None) -> None:
    for term in terms:
        if subjects is not None and not is_constant_within(term.columns, subjects):
            raise InputError(
                f"the term {term.name!r} varies within a subject, so permuting whole subjects "
                "cannot test it; pass the subjects as strata to test it"
            )
