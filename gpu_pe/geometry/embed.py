"""The main job: from distances to signed coordinates."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpu_pe.backends import BackendChoice
from gpu_pe.errors import InputError
from gpu_pe.geometry.commonality import CenteredOperator, is_half_precision
from gpu_pe.geometry.corrections import ADDITIVE, Correction, apply_correction, check_correction
from gpu_pe.geometry.embedding import Embedding, build_embedding
from gpu_pe.geometry.landmarks import (
    build_landmark_job,
    embed_from_landmarks,
    get_landmark_axis_count,
    resolve_landmarks,
)
from gpu_pe.geometry.spectrum import Solver
from gpu_pe.geometry.weights import resolve_center_weights
from gpu_pe.solvers.base import check_selection
from gpu_pe.sources.input import Input, Job, as_input
from gpu_pe.sources.reference import Reference


def embed(
    data: Any,
    n_components: int | None = 10,
    *,
    metric: Any = "precomputed",
    metric_params: Mapping[str, Any] | None = None,
    select: str = "magnitude",
    center: Any = None,
    squared: bool = False,
    similarities: bool = False,
    correction: str | None = None,
    landmarks: Any = None,
    tol: float | None = None,
    backend: BackendChoice = "auto",
    memory: int | str | None = None,
    client: Any = None,
    seed: int = 0,
) -> Embedding:
    """Give objects coordinates in a pseudo-Euclidean space, keeping the negative axes.

    Parameters
    ----------
    data : (n, n) array, or n raw objects if there is a ``metric``
        Symmetric distances, zero on the diagonal. They need not be a metric. Never changed.
    n_components : int or None
        At most so many axes; None keeps all. An axis whose eigenvalue is zero is never returned.
    metric, metric_params
        As in `pairwise_distances`.
    select : "magnitude" or "positive"
        The eigenvalues largest in size, which lose least; or the largest positive, as in PCoA.
    center : None, int, str or (n,) array
        The origin: the centroid, an object by its index or ID, or affine weights.
    squared, similarities : bool
        The matrix holds squared distances, or similarities K with D^2 = Kii + Kjj - 2 Kij.
    correction : None, "clip", "flip", "lingoes" or "cailliez"
        Make the space Euclidean: drop the negative axes, take them as positive, or add the least
        constant that removes them to the squared or to the plain distances.
    landmarks : int, indices or IDs, optional
        Approximate from the distances to so many sampled objects (10 for each axis are
        recommended), or to those listed.
    tol : float, optional
        Each axis has ``|Bv - lv| <= tol max|l|``. By default 1e-5 in float32, 1e-8 in float64.
    backend : "auto", "cpu" or "cuda"
    memory : int or str, optional
        A budget, in bytes or such as "8GB". By default, the memory that is free.
    client : dask.distributed.Client, optional
        Spread the rows over a cluster.
    seed : int
        For the solver's start and the landmarks. It means the same on every backend.

    Examples
    --------
    >>> star = embed([[0, 1, 1, 1], [1, 0, 2, 2], [1, 2, 0, 2], [1, 2, 2, 0]])
    >>> star.eigenvalues.round(6)
    array([ 2.  ,  2.  , -0.25])
    """
    check_selection(n_components, select)
    n_components = None if n_components is None else int(n_components)
    check_correction(correction)
    select = {"clip": "positive", "flip": "magnitude"}.get(correction or "", select)
    distance_input = as_input(
        data,
        metric=metric,
        metric_params=metric_params,
        squared=squared,
        similarities=similarities,
        backend=backend,
        memory=memory,
        client=client,
    )
    weights = resolve_center_weights(center, distance_input.n, distance_input.ids)
    landmark_count, landmark_indices = resolve_landmarks(landmarks, distance_input)
    solver = _choose_solver(distance_input, n_components, landmark_count, tol, seed)
    if landmarks is not None and correction in ADDITIVE:
        raise InputError(f"the {correction} constant needs every distance, not landmarks")
    if solver.n < distance_input.n:
        embedding = embed_from_landmarks(distance_input, solver, select, weights, landmark_indices)
        return _remove_negative_signs(embedding, correction)
    solver = solver.apply_budget(distance_input, solver.job)
    if weights is None and correction not in ADDITIVE:
        distances, solver = solver.validate_input(distance_input)
    else:
        distances = distance_input.open(solver.job)
    applied_correction = None
    reference = Reference.from_input(distance_input, distances.input_metadata)
    if correction in ADDITIVE:
        distances, applied_correction = apply_correction(distances, correction, solver)
        if not applied_correction.constant and is_half_precision(distances.input_metadata.dtype):
            select = "positive"  # any negative axis is within the input's rounding
    centered = CenteredOperator(distances, weights)
    eigenpairs = solver.find_eigenpairs(centered, select)
    embedding = build_embedding(centered, eigenpairs, select, reference, applied_correction)
    return _remove_negative_signs(embedding, correction)


def build_embedding_job(distance_input: Input, n_components: int | None, landmarks: Any) -> Job:
    """The job that `embed` runs for these arguments."""
    landmark_count = resolve_landmarks(landmarks, distance_input)[0]
    solver = _choose_solver(distance_input, n_components, landmark_count, None, 0)
    return build_landmark_job(distance_input, solver) if solver.n < distance_input.n else solver.job


def _choose_solver(
    distance_input: Input,
    n_components: int | None,
    landmarks: int | None,
    tol: float | None,
    seed: int,
) -> Solver:
    """The solver of the landmarks' matrix, or of the whole one if landmarks would save nothing."""
    if landmarks is not None:
        axis_count = get_landmark_axis_count(landmarks, n_components)
        if int(landmarks) + 2 <= distance_input.n:
            return Solver(int(landmarks), axis_count, distance_input.dtype, tol, seed)
    return Solver(distance_input.n, n_components, distance_input.dtype, tol, seed)


def _remove_negative_signs(embedding: Embedding, correction: str | None) -> Embedding:
    """Clipping and flipping change no coordinate: only which axes are kept, and what they mean."""
    if correction is None or correction in ADDITIVE:
        return embedding
    counts = embedding.signature
    target_field = "positive" if correction == "flip" else "zero"
    new_counts: dict[str, Any] = {
        target_field: getattr(counts, target_field) + counts.negative,
        "negative": 0,
    }
    return replace(
        embedding,
        eigenvalues=abs(embedding.eigenvalues),
        signature=replace(counts, **new_counts),
        projector=replace(embedding.projector, correction=Correction(correction)),
    )
