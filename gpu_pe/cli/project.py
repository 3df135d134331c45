"""Project new objects into a saved embedding.

The file has a row for each new object and a column for each embedded one, matched by ID. If the
model was made with --metric, it keeps that metric, and the file holds the raw new objects. Writes
coordinates.tsv and residuals.tsv.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from gpu_pe.cli import options, reporting
from gpu_pe.cli.outputs import POINT_FILES, OutputFiles, Summary, build_point_tables
from gpu_pe.errors import InputError


def configure_parser(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="model.npz, or the directory that embed wrote")
    parser.add_argument("file", type=Path, help="distances from the new objects, or raw objects")
    options.add_output(parser)
    parser.add_argument(
        "--self-similarities",
        metavar="COLUMN|NUMBER",
        help="for a model of similarities: each new object's similarity to itself",
    )
    options.add_options(parser, "backend", "scheduler", "seed")
    options.add_options(parser, "rarefy", "percent_identity", *options.OBJECT_OPTIONS)
    options.add_number_options(parser, matrix=False)
    parser.add_argument(
        "--metadata",
        type=Path,
        metavar="FILE",
        help="a table of labels for the report, with rows for reference objects, new ones or both",
    )
    options.add_metadata_options(parser)
    reporting.add_options(parser)


def run_command(args: Namespace) -> Summary:
    from gpu_pe.cli import reading
    from gpu_pe.geometry.serialization import load
    from gpu_pe.io.identities import is_in_ani_range

    embedding, report = load(args.model), reporting.Report(args)
    output = OutputFiles(args, [*POINT_FILES, *report.names])
    if args.feature_arrows:
        raise InputError("--feature-arrows needs the reference's table; give it to embed instead")
    if args.metadata and not report.names:
        raise InputError("--metadata needs --report or --figure")
    if (args.output / "eigenvalues.tsv").exists():
        raise InputError(
            f"{args.output} holds an embedding, whose coordinates.tsv would be lost; "
            "choose another output"
        )
    reference = embedding.projector.reference
    metric = None if reference.metric is None else reference.get_metric()
    queries, ids = reading.read_queries(args.file, metric, args)
    is_undecided = metric is None and args.percent_identity is None and not args.self_similarities
    # A model that was saved from Python does not record the conversion.
    if is_undecided and (reference.from_identities or is_in_ani_range(queries.values)):
        cause = "the model was fitted to" if reference.from_identities else "its values look like"
        raise InputError(
            f"{args.file}: {cause} percent identities; specify --percent-identity or, if the "
            "file holds distances, --no-percent-identity"
        )
    table = args.metadata and reading.read_metadata(args.metadata, args)
    rows = reporting.find_rows(table, embedding.ids, len(embedding.coordinates))
    new_rows = reporting.find_rows(table, ids, len(queries if metric else queries.values))
    if table is not None and max(rows + new_rows) < 0:
        raise InputError(f"{table.name} has no ID of the model, and none of {args.file}")
    if report.names:
        report.read_labels(table, rows, embedding.ids)
    with options.connect_scheduler(args) as client:
        projection = embedding.project(
            queries,
            self_similarities=_parse_self_similarities(args.self_similarities, queries),
            backend=options.get_backend_request(args),
            client=client,
        )
    new_columns = reporting.take_columns(table, new_rows)
    output.write(
        *build_point_tables(projection, projection.residual),
        *report.build_writers(
            embedding, None, projected=projection, projected_metadata=new_columns
        ),
    )
    m, k = projection.coordinates.shape
    low, high = float(projection.residual.min()), float(projection.residual.max())
    text = f"New objects: {m:,}. Axes: {k:,}. Signed residuals: from {low:.6g} to {high:.6g}."
    fields = {"new_objects": m, "axes": k, "residual_range": [low, high]}
    summary = Summary(text, fields | {"backend": projection.backend})
    return output.extend_summary(summary, reporting.REPORT_FILES)


def _parse_self_similarities(text: str | None, table: Any) -> Any:
    columns = getattr(table, "columns", None) or ()
    if text in columns:
        return table.values[:, columns.index(text)]
    try:
        return None if text is None else float(text)
    except ValueError:
        raise InputError(f"--self-similarities {text} is neither a column nor a number") from None
