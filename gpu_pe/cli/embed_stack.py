"""``gpu-pe embed`` for a file that holds a stack of matrices."""

from argparse import Namespace

import numpy as np

from gpu_pe.cli import options
from gpu_pe.cli.outputs import OutputFiles, Summary
from gpu_pe.errors import InputError
from gpu_pe.geometry.batch import embed_batch
from gpu_pe.sources.distance_matrix import DistanceMatrix

STACK_FILES = "coordinates.tsv", "eigenvalues.tsv", "signatures.tsv"
_SIGNATURE_COLUMNS = "positive", "negative", "zero", "tolerance"


def embed_stack(stack: DistanceMatrix, output: OutputFiles, args: Namespace) -> Summary:
    """Embed each matrix of (count, n, n) values, and write ``STACK_FILES``."""
    batch = embed_batch(
        stack,
        args.n_components,
        select=args.select,
        squared=args.squared,
        backend=options.get_backend_request(args),
    )
    if not len(batch.signature):
        raise InputError(f"{args.file} holds no matrices")
    count, n, k = batch.coordinates.shape
    matrices, axis_names = np.arange(count), [f"axis{number}" for number in range(1, k + 1)]
    coordinates = {
        "id": batch.ids[0] * count if batch.ids and batch.ids[0] else np.tile(np.arange(n), count),
        "matrix": matrices.repeat(n),
        **dict(zip(axis_names, batch.coordinates.reshape(count * n, k).T, strict=True)),
    }
    eigenvalues = {
        "matrix": matrices.repeat(k),
        "axis": axis_names * count,
        "eigenvalue": batch.eigenvalues.ravel(),
        "explained": batch.explained.ravel(),
    }
    signatures = {name: getattr(batch.signature, name) for name in _SIGNATURE_COLUMNS}
    output.write(coordinates, eigenvalues, {"matrix": matrices} | signatures)

    non_euclidean_count = int(np.count_nonzero(batch.signature.negative))
    negative_axis_count = int((batch.eigenvalues < 0).any(axis=1).sum())
    lines = [
        f"Matrices: {count:,}, of {n:,} objects each. Axes: {k:,}. Backend: {batch.backend}.",
        f"Not Euclidean: {non_euclidean_count:,}. "
        f"With a negative axis among those kept: {negative_axis_count:,}.",
        "An axis has the sign of its eigenvalue.",
    ]
    fields = {
        "matrices": count,
        "objects": n,
        "axes": k,
        "not_euclidean": non_euclidean_count,
        "with_negative_axis": negative_axis_count,
        "backend": batch.backend,
    }
    return Summary("\n".join(lines), fields)
