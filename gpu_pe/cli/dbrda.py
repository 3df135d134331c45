"""Ordinate the variation that a formula explains (dbRDA), and test its terms.

Writes terms.tsv, inertia.tsv, eigenvalues.tsv, the site scores in coordinates.tsv and
fitted_coordinates.tsv, and biplot.tsv.
"""

from argparse import ArgumentParser, Namespace

from gpu_pe.cli import designs, options, reporting
from gpu_pe.cli.inputs import open_dataset
from gpu_pe.cli.outputs import OutputFiles, Summary

_TABLES = "terms", "inertia", "eigenvalues", "coordinates", "fitted_coordinates", "biplot"


def configure_parser(parser: ArgumentParser) -> None:
    options.add_input_options(parser)
    options.add_metadata(parser, "")
    designs.add_model_options(parser, required=True)
    parser.add_argument(
        "--condition", metavar="TERMS", help="a formula whose effects are removed first"
    )
    parser.add_argument(
        "--categorical", action="store_true", help="take every numeric column as a factor"
    )
    parser.add_argument(
        "--unconstrained", type=int, default=2, metavar="N", help="residual axes (default: 2)"
    )
    options.add_output(parser, required=False)
    reporting.add_options(parser)


def run_command(args: Namespace) -> Summary:
    from gpu_pe.analysis.dbrda import run_dbrda

    report = reporting.Report(args)
    output = OutputFiles(args, [f"{name}.tsv" for name in _TABLES] + report.names)
    with open_dataset(args) as dataset:
        context = designs.create_model_context(dataset, args)
        report.read_dataset(dataset)
        if args.dry_run:
            return dataset.summarize_plan(context.job)
        result = run_dbrda(context)
        report_writers = report.build_writers(result, dataset.input)
    axes, ids = list(result.biplot.columns), result.ids or range(dataset.input.n)
    residual_values = result.unconstrained_eigenvalues.tolist()
    all_axes = axes + [f"MDS{index + 1}" for index in range(len(residual_values))]
    scores = *result.coordinates.T, *result.unconstrained_coordinates.T
    output.write(
        designs.build_columns(result.table, "term"),
        designs.build_columns(result.inertia, "component"),
        {"axis": all_axes, "eigenvalue": result.eigenvalues.tolist() + residual_values},
        {"id": ids} | dict(zip(all_axes, scores, strict=True)),
        {"id": ids} | dict(zip(axes, result.fitted_coordinates.T, strict=True)),
        designs.build_columns(result.biplot, "column"),
        *report_writers,
    )
    summary = designs.summarize_model(result, context).extend(
        f"{designs.format_table(result.inertia)}\n"
        f"Constrained eigenvalues: {', '.join(f'{x:.5g}' for x in result.eigenvalues) or 'none'}.",
        inertia=designs.list_records(result.inertia, "component"),
        eigenvalues=result.eigenvalues.tolist(),
        unconstrained_eigenvalues=residual_values,
    )
    return output.extend_summary(dataset.summarize(*summary), reporting.REPORT_FILES)
