"""The readers of input files, which apply the command line's options."""

import re
import warnings
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpu_pe.cli import options
from gpu_pe.cli.options import format_flag, get_keywords
from gpu_pe.errors import InputError
from gpu_pe.ids import format_names
from gpu_pe.io.distances import read_distances
from gpu_pe.io.id_files import read_ids
from gpu_pe.io.identities import convert_query_identities
from gpu_pe.io.numbers import Numbers, read_numbers
from gpu_pe.io.objects import read_graph, read_objects, read_substitution
from gpu_pe.io.tables import Table, read_table
from gpu_pe.io.trees import read_tree
from gpu_pe.metrics import Metric, Objects, rarefy_counts, resolve_metric
from gpu_pe.sources.distance_matrix import DistanceMatrix

_OBJECT_FILE_PATTERN = re.compile(r"\.(fasta|fas?|f[an]a|ts)\b|_(TRAIN|TEST)\b")


def resolve_metric_option(args: Namespace) -> Metric | None:
    """``--metric`` with its parameters, or None for precomputed distances."""
    if args.metric == "precomputed":
        for name in get_keywords(args, options.RAW_OBJECT_OPTIONS):
            raise InputError(f"{format_flag(name)} applies to raw objects; give --metric too")
        return None
    params = get_keywords(args, options.METRIC_OPTIONS)
    if params.get("genotypes") and args.format == "alleles":
        raise InputError("0 is a missing call in --format alleles, but a call with --genotypes")
    if path := params.get("matrix"):
        params["matrix"] = read_substitution(path) if path.is_file() else str(path)
    if path := params.get("tree"):
        params["tree"] = read_tree(path)
    elif "unifrac" in args.metric.lower():
        raise InputError(f"the metric {args.metric} needs a tree; specify its file with --tree")
    if path := params.get("taxa"):
        params["taxa"] = read_ids(path)
    return resolve_metric(args.metric, params)


def read_matrix(path: Path, args: Namespace) -> DistanceMatrix:
    keywords = get_keywords(args, options.MATRIX_OPTIONS | options.NUMBER_OPTIONS)
    try:
        matrix = read_distances(path, **keywords)
    except InputError as error:
        if _OBJECT_FILE_PATTERN.search(path.name):
            raise InputError(
                f"{error}. If it holds series or sequences, say how to compare them with --metric"
            ) from None
        raise
    is_similarity = matrix.values.ndim == 2 and (matrix.values[:1, :1] == 100).any()
    if is_similarity and not getattr(args, "similarities", False):
        raise InputError(
            f"{path} has 100 on its diagonal, where a distance is 0; convert percent identities "
            "with --percent-identity, or specify --similarities for a kernel"
        )
    return matrix


def read_metadata(path: Path, args: Namespace) -> Table:
    keywords = get_keywords(args, options.FILE_OPTIONS, "metadata_")
    return read_table(path, id_column=args.id_column, **keywords)


def read_numeric(path: Path, args: Namespace) -> Numbers:
    return read_numbers(path, **get_keywords(args, options.NUMBER_OPTIONS))


def load_objects(path: Path, metric: Metric, args: Namespace, *, is_query: bool = False) -> Objects:
    """A file's objects, validated for this metric. ``.classes`` has a UCR or .ts file's labels."""
    for name in get_keywords(args, options.MATRIX_OPTIONS):
        raise InputError(
            f"{format_flag(name)} is for a file of distances, but {path} holds objects"
        )
    if metric.name == "geodesic":
        return metric.prepare_objects(read_graph(path))
    keywords = get_keywords(args, options.OBJECT_OPTIONS | options.NUMBER_OPTIONS)
    raw = read_objects(path, strings=metric.reads_strings, **keywords)
    if args.format is None and _is_distance_matrix(raw):
        raise InputError(
            f"{path} looks like a distance matrix already, but the metric {metric.name} is for "
            "raw objects; if its rows are features, give --format table"
        )
    try:
        raw = raw if args.rarefy is None else _rarefy_samples(raw, path, args)
        prepared = metric.prepare_objects(raw)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    # Without --format a table of queries stays one, so that the model can detect distances in it.
    return raw if is_query and args.format is None and raw.kind != prepared.kind else prepared


def _rarefy_samples(table: Objects, path: Path, args: Namespace) -> Objects:
    """Samples without IDs are named by their input row, so that metadata still joins."""
    table = replace(table, ids=table.ids or tuple(map(str, range(len(table)))))
    result = rarefy_counts(table, args.rarefy, seed=getattr(args, "seed", 0))
    if dropped_ids := result.dropped_ids:
        warnings.warn(
            f"--rarefy dropped {len(dropped_ids):,} of the {len(table):,} samples in {path}, whose "
            f"totals are below {args.rarefy:,}: {format_names(dropped_ids, len(dropped_ids))}",
            stacklevel=1,
        )
    return result.objects


def read_queries(
    path: Path, metric: Metric | None, args: Namespace
) -> tuple[Any, tuple[str, ...] | None]:
    """New objects under a metric, or else their distances to the reference objects; and the IDs."""
    if metric is None:
        if args.rarefy is not None:
            raise InputError("--rarefy applies to raw objects, but the model has none")
        table = read_numeric(path, args)
        table = convert_query_identities(table, path) if args.percent_identity else table
        return table, table.rows
    objects = load_objects(path, metric, args, is_query=True)
    return objects, objects.ids


def _is_distance_matrix(objects: Objects) -> bool:
    """Tests the diagonal, and the first row against the first column."""
    values = objects.values
    if objects.kind != "table" or not 2 < len(values) == values.shape[1]:
        return False
    return bool(
        values[0].any() and not values.diagonal().any() and (values[0] == values[:, 0]).all()
    )
