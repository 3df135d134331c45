"""Orthogonal Procrustes alignment of replicate embeddings, within the axes of each sign."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_pe.arrays import Array, to_host
from gpu_pe.backends import Backend, BackendChoice, choose_backend
from gpu_pe.errors import InputError
from gpu_pe.geometry.batch import BatchEmbedding
from gpu_pe.geometry.embedding import Embedding
from gpu_pe.ids import find_label_order
from gpu_pe.progress import track_progress
from gpu_pe.sources.batches import get_output_backend
from gpu_pe.threads import split_range

_CHUNK_ENTRIES = 1 << 20


@dataclass(frozen=True, eq=False)
class Alignment:
    """Replicates in the reference's frame, their objects in the reference's order.

    Attributes
    ----------
    coordinates : (..., n, m) array
        The reference's k axes come first. Further axes follow if a replicate has more positive, or
        more negative, axes than the reference: there the reference is zero.
    signs : (m,) array
        +1 or -1 for each axis.
    displacement : (n,) array
        The root mean square over replicates of each object's distance from its reference position.
        All axes count positively here, so that movements cannot cancel.
    disparity : (...) array
        A replicate's sum of squared displacements, over the reference's sum of squares.
    ids : tuple of str or None
        The reference's.
    """

    coordinates: Array
    signs: Array
    displacement: Array
    disparity: Array
    ids: tuple[str, ...] | None


def align(
    replicates: BatchEmbedding | Sequence[Embedding],
    reference: Embedding,
    *,
    backend: BackendChoice = "auto",
) -> Alignment:
    """Move, rotate and reflect each replicate as close to the reference as it can come.

    This is orthogonal Procrustes analysis, done once within the positive axes and once within the
    negative ones. Nothing is stretched and the two kinds never mix, so every signed squared
    interval within a replicate stays as it was.

    Parameters
    ----------
    replicates : BatchEmbedding, or a sequence of Embedding
        Of the reference's objects: matched by ID where both sides have IDs, else by position.
    reference : Embedding
    """
    _check_arguments(replicates, reference)
    points, signs = _stack_replicates(replicates, reference)
    batch_shape, (n, k) = signs.shape[:-1], points.shape[1:]
    signs, count = signs.reshape(len(points), k), len(points)

    output_signs = _extend_signs(to_host(reference.signs), signs)
    m = len(output_signs)
    compute_backend = choose_backend(backend, points, cpu_seconds=count * m * (1e-6 + 1e-8 * n))
    output = get_output_backend(compute_backend, points)
    byte_count, description = count * n * m * points.itemsize, f"aligning {count:,} replicates"
    output.check_memory(byte_count, description, "embed them with fewer axes")
    target = compute_backend.asarray(_pad_axes(to_host(reference.coordinates), m), np.float64)
    centroid = target.mean(axis=0)
    target = target - centroid
    total_squares = compute_backend.xp.square(target).sum()

    coordinates, disparity = output.xp.empty((count, n, m), points.dtype), output.xp.empty(count)
    totals = compute_backend.xp.zeros(n)
    with track_progress("aligning", count, "replicates") as advance:
        for part in split_range(count, _CHUNK_ENTRIES // (n * max(m, k))):
            chunk = compute_backend.asarray(points[part], np.float64)
            rotated = _rotate_replicates(chunk, signs[part], target, output_signs, compute_backend)
            squared = compute_backend.xp.square(rotated - target).sum(axis=2)
            totals += squared.sum(axis=0)
            coordinates[part] = output.asarray(rotated + centroid, points.dtype)
            disparity[part] = output.asarray(squared.sum(axis=1) / total_squares)
            advance(len(chunk))
    return Alignment(
        coordinates.reshape(*batch_shape, n, m),
        output.asarray(output_signs),
        output.asarray(compute_backend.xp.sqrt(totals / count)),
        disparity.reshape(batch_shape),
        reference.ids,
    )


def _check_arguments(replicates: Any, reference: Any) -> None:
    if not isinstance(reference, Embedding):
        raise InputError(f"the reference must be a result of embed, not {type(reference).__name__}")
    if not reference.coordinates.size:
        raise InputError("the reference has no axes to align to")
    if isinstance(replicates, BatchEmbedding):
        count = replicates.norm.size
    elif isinstance(replicates, Sequence) and all(isinstance(r, Embedding) for r in replicates):
        count = len(replicates)
    else:
        raise InputError(
            "replicates must be the result of embed_batch, or a list of results of embed"
        )
    if not count:
        raise InputError("there are no replicates to align")


def _stack_replicates(replicates: Any, reference: Embedding) -> tuple[Array, np.ndarray]:
    """Coordinates (count, n, k), rows in the reference's order, and signs (..., k) on the host."""
    n, is_batch = len(reference.coordinates), isinstance(replicates, BatchEmbedding)
    points: Any = replicates.coordinates if is_batch else [item.coordinates for item in replicates]
    sizes = map(len, points) if isinstance(points, list) else points.shape[-2:-1]
    for index, size in enumerate(sizes):
        if size != n:
            raise InputError(f"replicate {index} has {size:,} objects, but the reference has {n:,}")
    if is_batch:
        signs, ids = to_host(replicates.signs), replicates.ids or []
        points = points.reshape(math.prod(signs.shape[:-1]), n, signs.shape[-1])
    else:
        k = max(array.shape[1] for array in points)
        ids = [replicate.ids for replicate in replicates]
        signs = np.array([_pad_axes(to_host(replicate.signs), k) for replicate in replicates])
        points = np.stack([_pad_axes(array, k) for array in points])
    if not reference.ids:
        _check_id_orders(ids)
    elif any(each not in (None, reference.ids) for each in ids):
        points = points.copy()
        for index, replicate_ids in enumerate(ids):
            order = find_label_order(replicate_ids, reference.ids, n, f"replicate {index}")
            points[index] = points[index] if order is None else points[index][order]
    return points, signs


def _check_id_orders(ids: Sequence[tuple[str, ...] | None]) -> None:
    """Matching by position cannot be right for two replicates whose IDs differ only in order."""
    orders: dict[frozenset[str], tuple[str, ...]] = {}
    for replicate_ids in filter(None, dict.fromkeys(ids)):
        previous = orders.setdefault(frozenset(replicate_ids), replicate_ids)
        if previous != replicate_ids:
            raise InputError(
                f"replicates {ids.index(previous)} and {ids.index(replicate_ids)} have their "
                "IDs in different orders, and the reference has no IDs; embed it with its IDs"
            )


def _pad_axes(array: Array, k: int) -> Array:
    """With zeros added along the last axis, up to length k."""
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, k - array.shape[-1])])


def _extend_signs(reference: np.ndarray, replicates: np.ndarray) -> np.ndarray:
    """The reference's signs, then as many more of each kind as any replicate needs."""
    counts = [(replicates == sign).sum(1).max() - (reference == sign).sum() for sign in (1, -1)]
    extra = np.maximum(counts, 0)
    return np.concatenate([reference, np.repeat([1, -1], extra).astype(reference.dtype)])


def _rotate_replicates(
    points: Array, signs: np.ndarray, target: Array, output_signs: np.ndarray, backend: Backend
) -> Array:
    """Centred replicates (count, n, m), rotated within each kind of axis onto a centred target."""
    xp, (count, k) = backend.xp, signs.shape
    points = points - points.mean(axis=1, keepdims=True)
    covariance, rotation = points.swapaxes(1, 2) @ target, xp.zeros((count, k, len(output_signs)))
    for sign in 1, -1:
        if not len(axes := np.flatnonzero(output_signs == sign)):
            continue
        # A replicate's j-th axis of this sign maps to the j-th output axis of this sign.
        positions = np.where(signs == sign, np.cumsum(signs == sign, axis=1) - 1, -1)
        selection = backend.asarray(positions[:, :, None] == np.arange(len(axes)), np.float64)
        left, _, right = xp.linalg.svd(selection.swapaxes(1, 2) @ covariance[:, :, axes])
        rotation[:, :, axes] = selection @ (left @ right)
    return points @ rotation
