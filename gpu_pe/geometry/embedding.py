"""The result of ``embed``, and its construction from eigenpairs."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from typing import Any, BinaryIO

import numpy as np

from gpu_pe.arrays import Array, to_host
from gpu_pe.atomic import PathLike, stage_file
from gpu_pe.backends import BackendChoice, choose_backend
from gpu_pe.geometry.commonality import CenteredOperator
from gpu_pe.geometry.corrections import Correction
from gpu_pe.geometry.projection import Projection, Projector, build_coordinate_frame
from gpu_pe.geometry.signature import Signature, count_signature
from gpu_pe.ids import resolve_indices
from gpu_pe.metrics import Metric
from gpu_pe.metrics.unifrac import UniFrac
from gpu_pe.solvers.base import Eigenpairs, compute_orientation, compute_priority
from gpu_pe.sources.reference import Reference

# The model file; see docs/models.md.
FORMAT_VERSION, OBJECTS_PREFIX = 2, "objects_"
HEADER_FIELDS = "trace", "norm", "backend", "passes"
_PROJECTOR_ARRAYS = "vectors", "weights", "diagonal", "origin", "turn"


@dataclass(frozen=True, eq=False)
class Landmarks:
    """The objects from which an approximate embedding was made, and how well it did.

    Attributes
    ----------
    indices : (L,) array
    error : float
        The relative error, in the Frobenius norm, of all squared intervals, truncation included.
        It is estimated from a weighted sample of ``pairs`` pairs that favours outliers.
    """

    indices: np.ndarray = field(repr=False)
    error: float
    pairs: int


@dataclass(frozen=True, eq=False)
class Proportions:
    """Each axis's eigenvalue as a fraction of a total.

    Attributes
    ----------
    values : (k,) float64 host array
    denominator : str
        The name of the total, such as "the trace". It completes the phrase "19.4% of ...".
    """

    values: np.ndarray
    denominator: str


@dataclass(frozen=True, eq=False)
class Embedding:
    """Objects as points of a pseudo-Euclidean space.

    The squared interval between two points is ``(x - y) ** 2 @ signs``. With every axis kept it
    is the objects' squared distance.

    Attributes
    ----------
    coordinates : (n, k) array
    eigenvalues : (k,) float64 array
        Signed, in the order selected. Each is the sum of its axis's squared coordinates.
    signature : Signature
    residuals : (n,) float64 array
        What the axes kept miss of each object's squared interval to the centre. Of either sign.
    trace, norm : float
        The sum of all n eigenvalues, and the root of the sum of their squares.
    ids : tuple of str or None
    backend : "cpu" or "cuda"
        The one that ran.
    passes : int
        How many times the distances were read.
    landmarks : Landmarks or None
        If set, the embedding is approximate, and ``trace`` and ``norm`` are estimates.
    positive_sum : float or None
        The sum of all positive eigenvalues, before any flip. None unless the spectrum is known.
    """

    coordinates: Array
    eigenvalues: Array
    signature: Signature
    residuals: Array = field(repr=False)
    trace: float = field(repr=False)
    norm: float = field(repr=False)
    ids: tuple[str, ...] | None = field(repr=False)
    backend: str
    passes: int
    projector: Projector = field(repr=False)
    landmarks: Landmarks | None = None
    positive_sum: float | None = field(default=None, repr=False)

    @property
    def correction(self) -> Correction | None:
        """The correction that was asked for, with its constant."""
        return self.projector.correction

    @property
    def signs(self) -> Array:
        """+1 or -1 for each axis."""
        return np.sign(self.eigenvalues).astype(np.int8)

    @property
    def explained(self) -> Array:
        """Each axis's squared eigenvalue over the sum of all n of them. It does not depend on k."""
        return (self.eigenvalues / (self.norm or 1)) ** 2

    @property
    def explained_trace(self) -> Array:
        """Each eigenvalue over the sum of all of them. It can be negative, or exceed 1."""
        return self.eigenvalues / (self.trace or math.nan)

    @property
    def proportions(self) -> Proportions:
        """The proportions for plots and summaries: of the trace, so they do not depend on k."""
        return Proportions(to_host(self.explained_trace), "the trace")

    @property
    def export_proportions(self) -> Proportions:
        """The proportions for exported ordinations. Those of positive axes sum to at most 1."""
        values = to_host(self.eigenvalues)
        if self.positive_sum is None:
            magnitudes = float(abs(values).sum()), "the sum of the kept eigenvalues' magnitudes"
            total, name = max((self.trace, "the trace"), magnitudes)
        elif self.correction and self.correction.name == "flip":
            total = max(2 * self.positive_sum - self.trace, float(values.sum()))
            name = "the sum of all eigenvalues' magnitudes"
        else:
            total, name = self.positive_sum, "the sum of all positive eigenvalues"
        return Proportions(values / total, name)

    @property
    def relative_error(self) -> float:
        """The fraction of the commonality's Frobenius norm that the axes kept miss.

        It comes from a difference, so it cannot resolve less than the root of the dtype's epsilon.
        """
        return math.sqrt(max(1 - float(self.explained.sum()), 0)) if self.norm else 0.0

    @property
    def axis_names(self) -> list[str]:
        """``axis1``, ``axis2``, ``axis3_negative``, ...: a name carries its sign into any table."""
        signs = self.signs.tolist()
        return [f"axis{i}{'_negative' * (sign < 0)}" for i, sign in enumerate(signs, 1)]

    def project(
        self,
        new: Any,
        *,
        self_similarities: Any = None,
        backend: BackendChoice = "auto",
        client: Any = None,
    ) -> Projection:
        """Project new objects. An embedded object projects to its own coordinates.

        Parameters
        ----------
        new : (m, n) array, or m raw objects if the embedding has a metric
            Of the same kind as what was embedded: distances to its n objects, their squares, or
            similarities. Columns that have IDs, as in a pandas frame, are matched by ID. With
            landmarks, their columns are enough.
        self_similarities : float or (m,) array
            For similarities: that of each new object to itself.
        client : dask.distributed.Client, optional
            Spread the new objects over a cluster.
        """
        return self.projector.project(new, self_similarities, backend, self.axis_names, client)

    def compute_squared_distances(self, rows: Any = None, columns: Any = None) -> Array:
        """Estimate squared distances as the squared interval plus both objects' residuals.

        Parameters
        ----------
        rows, columns : indices, IDs, a slice or a boolean mask
            Of embedded objects; by default, all of them.

        Returns
        -------
        (len(rows), len(columns)) float64 array
            Zero from an object to itself. An estimate can be negative, and is never clamped.

        Examples
        --------
        >>> from gpu_pe import embed
        >>> embed([[0, 1, 3], [1, 0, 1], [3, 1, 0]]).compute_squared_distances([0], [1, 2]).round(6)
        array([[1., 9.]])
        """
        backend, n = choose_backend("auto", self.coordinates), len(self.coordinates)
        i = backend.asarray(resolve_indices(rows, n, self.ids, "rows"))
        j = backend.asarray(resolve_indices(columns, n, self.ids, "columns"))
        description = f"estimating {len(i):,} x {len(j):,} squared distances"
        backend.check_memory(9 * len(i) * len(j), description, "pass fewer rows at a time")
        a, b = (self.coordinates[indices].astype(np.float64) for indices in (i, j))
        result = (-2 * a * self.signs) @ b.T
        result += (a**2 @ self.signs + self.residuals[i])[:, None]
        result += b**2 @ self.signs + self.residuals[j]
        result[i[:, None] == j] = 0
        return result

    def save(self, path: PathLike | BinaryIO) -> None:
        """Write one ``.npz`` file for `gpu_pe.load`: to a path, atomically, or to a binary file."""
        if isinstance(path, str | os.PathLike):
            with stage_file(path) as temporary, temporary.open("wb") as file:
                return self.save(file)
        projector, reference = self.projector, self.projector.reference
        landmarks, metric = self.landmarks, reference.metric
        params = metric.params if isinstance(metric, Metric) and metric.builtin else None
        header = {name: getattr(self, name) for name in HEADER_FIELDS} | {
            "ids": self.ids,
            "positive_sum": self.positive_sum,
            "signature": asdict(self.signature),
            "squared": reference.squared,
            "from_identities": reference.from_identities,
            "largest": projector.largest,
            "mean": projector.mean,
            "correction": projector.correction and asdict(projector.correction),
            "landmarks": landmarks and {"error": landmarks.error, "pairs": landmarks.pairs},
            "metric": metric.name if isinstance(metric, Metric) else metric,
            "metric_params": params,
        }
        # Version 2 adds sparse objects and trees. Any other model opens in release 0.1.0.
        is_sparse = reference.objects is not None and reference.objects.kind == "sparse"
        has_tree = isinstance(metric, UniFrac)
        arrays = {
            "format_version": np.array(FORMAT_VERSION if is_sparse or has_tree else 1),
            **{name: getattr(self, name) for name in ("coordinates", "eigenvalues", "residuals")},
            **{name: getattr(projector, name) for name in _PROJECTOR_ARRAYS},
            "vector_eigenvalues": projector.eigenvalues,
            "self_similarities": reference.self_similarities,
            "landmarks": reference.positions,
        }
        if reference.objects is not None:
            arrays |= {OBJECTS_PREFIX + key: a for key, a in reference.objects.to_arrays().items()}
        present: dict[str, Any] = {name: to_host(a) for name, a in arrays.items() if a is not None}
        text = json.dumps(header | {"arrays": list(present)})
        present["header"] = np.frombuffer(text.encode(), np.uint8)
        return np.savez(path, **present)

    def to_pandas(self) -> Any:
        """The coordinates as a data frame, indexed by ID, with `axis_names` as its columns."""
        return build_coordinate_frame(self.coordinates, self.ids, self.axis_names)

    def to_skbio(self) -> Any:
        """As scikit-bio's ``OrdinationResults``, with `export_proportions`. Signs are kept."""
        import pandas as pd
        from skbio import OrdinationResults

        # scikit-bio lists the IDs, which is ten times slower from pandas's own type for text.
        ids = pd.Index(self.ids or list(map(str, range(len(self.coordinates)))), object)
        proportions = self.export_proportions
        return OrdinationResults(
            "PE",
            f"Pseudo-Euclidean embedding (proportions of {proportions.denominator})",
            pd.Series(to_host(self.eigenvalues), self.axis_names),
            pd.DataFrame(to_host(self.coordinates), ids, self.axis_names, copy=True),
            proportion_explained=pd.Series(proportions.values, self.axis_names),
        )


def build_embedding(
    centered: CenteredOperator,
    eigenpairs: Eigenpairs,
    select: str,
    reference: Reference,
    correction: Correction | None = None,
) -> Embedding:
    distances, backend, unit = centered.distances, centered.backend, centered.distances.unit
    spectrum = eigenpairs.spectrum
    zero_tolerance = centered.compute_tolerances(len(spectrum) == centered.n, np.float64)[0]
    k = int((compute_priority(eigenpairs.values, select) > zero_tolerance).sum())
    values, vectors = eigenpairs.values[:k] * unit, eigenpairs.vectors[:k]
    vectors = vectors * compute_orientation(vectors) if k else vectors
    coordinates: Array = vectors.T * backend.asarray(np.sqrt(abs(values)))
    diagonal = centered.diagonal * unit
    residuals = backend.asarray(diagonal) - coordinates**2 @ backend.asarray(np.sign(values))
    coordinates = backend.xp.ascontiguousarray(coordinates, distances.dtype)
    signature = count_signature(centered, spectrum, select)
    return Embedding(
        coordinates=distances.convert_output(coordinates),
        eigenvalues=distances.convert_output(values.copy()),
        signature=signature,
        residuals=distances.convert_output(residuals),
        trace=centered.trace * unit,
        norm=centered.norm * unit,
        ids=distances.ids,
        backend=backend.name,
        passes=distances.passes,
        projector=Projector(
            reference,
            distances.convert_output(vectors, distances.dtype),
            values,
            centered.null_vector,
            diagonal,
            distances.largest,
            distances.mean * unit,
            correction,
        ),
        positive_sum=float(spectrum[spectrum > 0].sum()) * unit if signature.exact else None,
    )
