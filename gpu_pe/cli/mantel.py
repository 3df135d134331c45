"""Test the correlation between two distance matrices (the Mantel test).

The other matrices are joined to the first by ID. Options on the text, such as --decimal, apply to
every file. Options on a matrix, such as --layout, apply to the first; --other-layout and
--control-layout apply to the others. With -o, writes mantel.tsv.
"""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

from gpu_pe.cli import designs, options
from gpu_pe.cli.inputs import open_dataset
from gpu_pe.cli.outputs import OutputFiles, Summary
from gpu_pe.errors import InputError

_SCALE_OPTIONS = {name: {"action": BooleanOptionalAction} for name in ("squared", "similarities")}
_PER_FILE_OPTIONS = _SCALE_OPTIONS | options.MATRIX_OPTIONS | options.NUMBER_OPTIONS


def configure_parser(parser: ArgumentParser) -> None:
    options.add_input_options(parser)
    parser.add_argument("other", type=Path, help="a second matrix")
    parser.add_argument(
        "--control", type=Path, metavar="FILE", help="a third matrix, for the partial test"
    )
    parser.add_argument(
        "--method", choices=["pearson", "spearman"], default="pearson", help="default: pearson"
    )
    parser.add_argument(
        "--alternative",
        choices=["greater", "less", "two-sided"],
        default="greater",
        help="the sign of the correlation to detect (default: greater)",
    )
    options.add_metadata(parser, ", for --strata and --where")
    designs.add_permutation_options(parser)
    options.add_output(parser, required=False)
    for name in "other", "control":
        group = parser.add_argument_group(f"reading the {name} matrix")
        options.add_prefixed_options(group, f"{name}_", _PER_FILE_OPTIONS)
    parser.set_defaults(categorical=True)  # any column can define strata


def run_command(args: Namespace) -> Summary:
    from gpu_pe.analysis.mantel import InvalidMatrixError, build_mantel_job, run_mantel_test

    if not args.control and (unused := options.get_keywords(args, _PER_FILE_OPTIONS, "control_")):
        raise InputError(f"--control-{next(iter(unused)).replace('_', '-')} needs --control FILE")
    output = OutputFiles(args, ["mantel.tsv"])
    with open_dataset(args) as dataset:
        if args.dry_run:
            job = build_mantel_job(dataset.input.n, 3 if args.control else 2, args.permutations)
            return dataset.summarize_plan(job)
        try:
            result = run_mantel_test(
                dataset.input,
                _read_input(args, "other"),
                args.method,
                args.control and _read_input(args, "control"),
                alternative=args.alternative,
                permutations=args.permutations,
                strata=designs.get_blocks(dataset, args.strata),
                seed=args.seed,
            )
        except InvalidMatrixError as error:
            name, cause = error.args
            if name == "x":
                raise InputError(f"{args.file}: {cause}") from None
            name = "other" if name == "y" else name
            raise InputError(f"{getattr(args, name)}: {cause}{_format_hint(name)}") from None
    names = "method", "alternative", "is_partial", "permutations", "permutation_scheme"
    row = designs.get_statistics(result, ("statistic", "p_value"))
    fields = {"objects": result.n, **row, **{name: getattr(result, name) for name in names}}
    output.write({name: [value] for name, value in fields.items()})
    text = (
        f"Objects: {result.n:,}. {designs.describe_permutations(result)}\n"
        f"{'Partial ' * result.is_partial}Mantel test ({result.method.title()}): "
        f"r = {result.statistic:.5g}"
        + f", p = {result.p_value:.5g} ({result.alternative})"
        * bool(result.permutations)
    )
    return output.extend_summary(dataset.summarize(text, fields | {"backend": result.backend}))


def _read_input(args: Namespace, name: str) -> Any:
    """The file ``args.<name>``, under its own options and the shared ones."""
    from gpu_pe.cli.reading import read_matrix
    from gpu_pe.sources.input import Input

    settings = options.get_keywords(args, options.NUMBER_OPTIONS)
    settings |= options.get_keywords(args, _PER_FILE_OPTIONS, f"{name}_")
    path = getattr(args, name)
    if args.squared and "squared" not in settings:  # the values cannot show it
        raise InputError(
            f"--squared describes {args.file}; specify --{name}-squared or --no-{name}-squared "
            f"for {path}"
        )
    try:
        matrix = read_matrix(path, Namespace(**settings))
    except InputError as error:
        raise InputError(f"{error}{_format_hint(name)}") from None
    scale = {key: settings.get(key, False) for key in _SCALE_OPTIONS}
    return Input(matrix, backend=options.get_backend_request(args), memory=args.memory, **scale)


def _format_hint(name: str) -> str:
    return f". For this file alone, write an option --NAME as --{name}-NAME"
