"""Compute signed squared distances from affine combinations of objects, such as centroids.

The combinations are the rows or the columns of a table of weights, or the centroids of groups.
Writes squared_distances.tsv; with --nearest, nearest.tsv; with --between, between.tsv.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gpu_pe.cli import options
from gpu_pe.cli.inputs import Dataset, open_dataset
from gpu_pe.cli.outputs import OutputFiles, Summary
from gpu_pe.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from gpu_pe.geometry.weights import Weights

_OPTIONAL_FILES = "squared_distances.tsv", "nearest.tsv", "between.tsv"
_MAX_ROUNDING_ERROR = 0.01  # of a sum of any number of weights


def configure_parser(parser: ArgumentParser) -> None:
    options.add_input_options(parser)
    parser.add_argument(
        "--weights", type=Path, metavar="FILE", help="a table with the objects' IDs on one axis"
    )
    options.add_labels(parser)
    targets = parser.add_mutually_exclusive_group()
    targets.add_argument(
        "--new", type=Path, metavar="FILE", help="measure to new objects, given as to project"
    )
    targets.add_argument("--between", action="store_true", help="measure between the combinations")
    parser.add_argument(
        "--nearest", action="store_true", help="write only the nearest combination to each object"
    )
    options.add_output(parser)


def run_command(args: Namespace) -> Summary:
    from gpu_pe.cli.reading import read_queries
    from gpu_pe.geometry.affine import (
        affine_squared_distances,
        build_affine_job,
        nearest_combination,
    )
    from gpu_pe.geometry.affine_pairs import affine_between
    from gpu_pe.geometry.affine_products import MIN_BATCH_SIZE
    from gpu_pe.geometry.weights import centroid_weights
    from gpu_pe.io.writers import write_matrix

    _check_options(args)
    kind = "between" if args.between else "nearest" if args.nearest else "squared_distances"
    output = OutputFiles(args, [f"{kind}.tsv"])
    with open_dataset(args) as dataset:
        matrix = dataset.input
        if args.weights:
            weights = _read_weights(dataset, args)
        else:
            weights = centroid_weights(dataset.metadata.get_groups(args.column))
        names = _get_names(weights.rows, weights.values.shape[0])
        row_count = min(len(names), MIN_BATCH_SIZE) if args.nearest or args.new else len(names)
        job = build_affine_job(matrix, weights.values, row_count)
        if args.dry_run:
            return dataset.summarize_plan(job)
        backend, queries = matrix.plan(job).budget.backend, None
        ids: Sequence[str] | None = matrix.ids
        if args.new:
            queries, ids = read_queries(args.new, matrix.metric, args)
        if args.between:
            values, ids = affine_between(matrix, weights), names
        elif args.nearest:
            nearest = nearest_combination(matrix, weights, new=queries)
            values = nearest.squared_distances
        else:
            values = affine_squared_distances(matrix, weights, new=queries)
    ids = _get_names(ids, values.shape[-1])
    if args.nearest:
        nearest_names = [names[index] for index in nearest.index]
        output.write({"id": ids, "nearest": nearest_names, "squared_distance": values})
    else:
        output.write(lambda path: write_matrix(path, [values.T], ids, names))

    low, high, negative = float(values.min()), float(values.max()), int((values < 0).sum())
    text = (
        f"Combinations: {len(names):,}. Signed squared distances: {values.size:,}, from {low:.6g} "
        f"to {high:.6g}; {negative:,} below zero. Backend: {backend}."
    )
    fields = {
        "objects": matrix.n,
        **({"new_objects": len(ids)} if args.new else {}),
        "combinations": len(names),
        "n_negative": negative,
        "squared_distance_range": [low, high],
        "backend": backend,
    }
    return output.extend_summary(dataset.summarize(text, fields), _OPTIONAL_FILES)


def _check_options(args: Namespace) -> None:
    has_metric = args.metric != "precomputed"  # objects may have their own classes
    if (args.weights and args.metadata) or not (args.weights or args.metadata or has_metric):
        raise InputError("give either --weights FILE, or --metadata FILE for groups' centroids")
    if args.weights and args.column:
        raise InputError("--column names the groups in --metadata; --weights uses its whole table")
    if args.between and args.nearest:
        raise InputError("--nearest is for objects, so it cannot be used with --between")


def _get_names(names: Sequence[str] | None, count: int) -> Sequence[str]:
    return names or [str(index) for index in range(count)]


def _read_weights(dataset: Dataset, args: Namespace) -> "Weights":
    """The objects are on the axis that has more of their IDs; in the columns if there is a tie."""
    from gpu_pe.cli.metadata import get_join_ids
    from gpu_pe.cli.reading import read_numeric
    from gpu_pe.geometry.weights import Weights
    from gpu_pe.ids import check_unique, find_label_order

    table, matrix = read_numeric(args.weights, args), dataset.input
    values, names, keys = table.values, table.rows, table.columns
    if values.ndim == 1:
        values = values[:, None] if names else values[None]
    id_set = set(_get_names(matrix.ids, matrix.n))
    if len(id_set.intersection(names or ())) > len(id_set.intersection(keys or ())):
        values, names, keys = values.T, keys, names
    check_unique(names or (), source_name=f"the combinations of {args.weights}")
    if keys:
        ids = get_join_ids(dataset.data, keys, str(args.weights), args)
        order = find_label_order(keys, ids, matrix.n, str(args.weights))
        if matrix.ids is None:
            values, keys = values if order is None else values[:, order], None
    elif matrix.ids:
        raise InputError(
            f"{args.weights} has no IDs by which to join its weights to the objects; if they are "
            'numbers, put them in the first column, under the header "id"'
        )
    return Weights(_correct_rounding(values), names, keys)


def _correct_rounding(values: "np.ndarray") -> "np.ndarray":
    """Adjust the rows whose sum differs from 1 only by rounding, as 3 times 0.333333 does."""
    import numpy as np

    from gpu_pe.arrays import get_float_dtype
    from gpu_pe.geometry.weights import rebalance_weights
    from gpu_pe.io.rounding import infer_rounding

    tolerance = infer_rounding(values) / 2 * np.count_nonzero(values, axis=1)
    adjusted = values.astype(np.float64)
    with np.errstate(all="ignore"):
        is_near_one = abs(adjusted.sum(1) - 1) <= np.minimum(tolerance, _MAX_ROUNDING_ERROR)
        rebalance_weights(adjusted)
    return np.where(is_near_one[:, None], adjusted, values).astype(get_float_dtype(values.dtype))
