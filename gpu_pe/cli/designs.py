"""The options and summaries that the commands with permutation tests have in common."""

import math
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from gpu_pe.cli import options
from gpu_pe.cli.inputs import Dataset
from gpu_pe.cli.outputs import Columns, Summary

if TYPE_CHECKING:
    import pandas as pd

    from gpu_pe.analysis.models import ModelContext, ModelTest

_SYMBOLS = {"statistic": "F", "r_squared": "R2", "p_value": "p", "adjusted_p_value": "Holm's p"}


def add_permutation_options(parser: ArgumentParser) -> None:
    parser.add_argument("--strata", metavar="NAME", help="a column of blocks to permute within")
    parser.add_argument("--permutations", type=int, default=999, metavar="N", help="default: 999")
    options.add_options(parser, "seed")


def add_model_options(parser: ArgumentParser, *, required: bool) -> None:
    parser.add_argument(
        "--formula",
        required=required,
        metavar="TERMS",
        help="columns of --metadata, as in 'age + site * diet'; C(x) makes numbers a factor",
    )
    parser.add_argument(
        "--by",
        choices=["terms", "margin"],
        help="test a term after those before it (terms, the default), or after all others",
    )
    parser.add_argument("--subjects", metavar="NAME", help="a column of blocks to permute whole")
    add_permutation_options(parser)


def get_blocks(dataset: Dataset, column: str | None) -> list[str] | None:
    return None if column is None else dataset.metadata.get_groups(column)


def create_model_context(dataset: Dataset, args: Namespace) -> "ModelContext":
    from gpu_pe.analysis.models import ModelContext

    data, condition = dataset.metadata.get_formula_data(), getattr(args, "condition", None)
    blocks = get_blocks(dataset, args.strata), get_blocks(dataset, args.subjects)
    model = args.formula, data, condition, args.by or "terms"
    axis_count = getattr(args, "unconstrained", 0)
    return ModelContext(dataset.input, *model, args.permutations, *blocks, args.seed, axis_count)


def summarize_model(result: "ModelTest", context: "ModelContext") -> Summary:
    n = context.distances.n
    model = get_statistics(result, ("statistic", "r_squared", "p_value", "adjusted_r_squared"))
    order = "those before it" if result.by == "terms" else "all others"
    lines = [
        f"Objects: {n:,}. {describe_permutations(result)}",
        f"Each term is tested after {order}.",
        format_table(result.table),
        f"Model: {format_statistics(model)}, adjusted R2 = {result.adjusted_r_squared:.5g}",
    ]
    if context.unpermuted_terms:
        lines.append(
            f"Constant within each stratum, so without a p: {', '.join(context.unpermuted_terms)}."
        )
    if context.covariates:
        lines.append(f"Numeric covariates: {', '.join(context.covariates)}. C(x) makes x a factor.")
    fields = {
        "objects": n,
        "by": result.by,
        "terms": list_records(result.table, "term"),
        "model": encode_numbers(model),
        "covariates": context.covariates,
        "permutations": result.permutations,
        "permutation_scheme": result.permutation_scheme,
        "backend": result.backend,
    }
    return Summary("\n".join(lines), fields)


def describe_permutations(result: Any) -> str:
    return f"Permutations: {result.permutations:,}, {result.permutation_scheme}."


def get_statistics(result: Any, names: tuple[str, ...]) -> dict[str, float | None]:
    values = {name: getattr(result, name) for name in names}
    return {name: None if math.isnan(value) else value for name, value in values.items()}


def format_statistics(row: dict[str, Any]) -> str:
    symbols = _SYMBOLS.items()
    return ", ".join(
        f"{text} = {row[key]:.5g}" for key, text in symbols if row.get(key) is not None
    )


def format_table(table: "pd.DataFrame") -> str:
    headers = _SYMBOLS | {"degrees_of_freedom": "df", "sum_of_squares": "SS"}
    table = table.rename(columns=headers).rename_axis(None)
    return table.to_string(na_rep="", float_format="{:.5g}".format)


def list_records(table: "pd.DataFrame", index_name: str) -> list[dict[str, Any]]:
    return list(map(encode_numbers, table.reset_index(names=index_name).to_dict("records")))


def build_columns(table: "pd.DataFrame", index_name: str) -> Columns:
    """For ``OutputFiles.write``. A NaN becomes an empty cell."""
    columns = table.reset_index(names=index_name).to_dict("list")
    return {name: [x if x == x else None for x in cells] for name, cells in columns.items()}


def encode_numbers(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity and no NaN."""
    return {
        key: None if value != value else str(value) if value in (math.inf, -math.inf) else value
        for key, value in row.items()
    }
