"""Test whether groups differ in location (PERMANOVA) and in dispersion (PERMDISP).

The groups come from --metadata, joined by ID, or from a UCR or .ts file itself. With -o, writes
tests.tsv, pairwise.tsv and objects.tsv, which has each object's signed squared distance to its
group's centre. With --formula, runs PERMANOVA on several terms and writes terms.tsv.
"""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from gpu_pe.cli import designs, options, reporting
from gpu_pe.cli.inputs import open_dataset
from gpu_pe.cli.outputs import OutputFiles, Summary
from gpu_pe.errors import InputError
from gpu_pe.ids import format_names

if TYPE_CHECKING:
    from gpu_pe.analysis.groups import GroupTest
    from gpu_pe.analysis.permdisp import Permdisp

_FILES = "tests.tsv", "pairwise.tsv", "objects.tsv", "terms.tsv", *reporting.REPORT_FILES
_STATISTICS = "statistic", "r_squared", "p_value"
_PAIR_COLUMNS = "test", "group_a", "group_b", "n", *_STATISTICS, "adjusted_p_value"


def configure_parser(parser: ArgumentParser) -> None:
    options.add_input_options(parser)
    options.add_labels(parser)
    designs.add_model_options(parser, required=False)
    parser.add_argument(
        "--pairwise", action="store_true", help="also test each pair, with Holm's correction"
    )
    parser.add_argument(
        "--center", choices=["centroid", "median"], help="of PERMDISP (default: centroid)"
    )
    options.add_output(parser, required=False)
    reporting.add_options(parser)


def run_command(args: Namespace) -> Summary:
    conflicts = ("formula", "column"), ("formula", "pairwise"), ("formula", "center")
    for first, second in *conflicts, ("subjects", "center"):
        if getattr(args, first) is not None and getattr(args, second):
            raise InputError(f"--{second} cannot be combined with --{first}")
    if args.by and args.formula is None:
        raise InputError("--by orders the terms of a formula; give --formula too")
    return _test_groups(args) if args.formula is None else _test_formula(args)


def _test_formula(args: Namespace) -> Summary:
    from gpu_pe.analysis.models import ModelTest

    report = reporting.Report(args)
    output = OutputFiles(args, ["terms.tsv", *report.names])
    with open_dataset(args) as dataset:
        context = designs.create_model_context(dataset, args)
        report.read_dataset(dataset)
        if args.dry_run:
            return dataset.summarize_plan(context.job)
        result = ModelTest(**context.run_test("PERMANOVA"))
        report_writers = report.build_test_writers(dataset, [result])
    output.write(designs.build_columns(result.table, "term"), *report_writers)
    summary = dataset.summarize(*designs.summarize_model(result, context))
    return output.extend_summary(summary, _FILES)


def _test_groups(args: Namespace) -> Summary:
    from gpu_pe.analysis.groups import GroupTestContext
    from gpu_pe.analysis.permanova import run_permanova
    from gpu_pe.analysis.permdisp import run_permdisp

    report = reporting.Report(args, has_dispersion=args.subjects is None)
    output = OutputFiles(args, [*_FILES[: 3 if args.subjects is None else 2], *report.names])
    with open_dataset(args) as dataset:
        matrix, labels = dataset.input, dataset.metadata.get_groups(args.column)
        strata, subjects = (designs.get_blocks(dataset, x) for x in (args.strata, args.subjects))
        design = args.permutations, strata, args.pairwise, args.seed, subjects
        context = GroupTestContext(matrix, labels, *design, args.center or "centroid")
        report.read_dataset(dataset)
        if args.dry_run:
            return dataset.summarize_plan(context.job)
        location = run_permanova(context)
        dispersion = run_permdisp(context) if subjects is None else None
        results = {"permanova": location} | ({"permdisp": dispersion} if dispersion else {})
        report_writers = report.build_test_writers(dataset, list(results.values()), labels)

    tests = [_build_test_row(name, result) for name, result in results.items()]
    pairs = [
        {"test": name, "group_a": pair.groups[0], "group_b": pair.groups[1], "n": pair.n}
        | designs.get_statistics(pair, (*_STATISTICS, "adjusted_p_value"))
        for name, result in results.items()
        for pair in result.pairwise
    ]
    tables: list[dict[str, Any]] = [
        {key: [row[key] for row in tests] for key in tests[0]},
        {key: [row[key] for row in pairs] for key in _PAIR_COLUMNS},
    ]
    fields = {
        "objects": matrix.n,
        "groups": dict(zip(location.groups, location.sizes, strict=True)),
        **{row["test"]: designs.encode_numbers(row) for row in tests},
        "pairwise": list(map(designs.encode_numbers, pairs)),
        "permutation_scheme": location.permutation_scheme,
        "backend": location.backend,
    }
    summary = Summary("\n".join(_describe_tests(location, tests, pairs)), fields)
    if dispersion is None:
        summary = summary.extend("PERMDISP is not run: it needs independent objects in a group.")
    else:
        ids, squares = matrix.ids or range(matrix.n), dispersion.squared_distances
        tables.append({"id": ids, "group": labels, "squared_distance": squares})
        summary = summary.extend(
            "\n".join(_describe_dispersions(dispersion)),
            center=dispersion.center,
            dispersions=dict(zip(dispersion.groups, dispersion.dispersions, strict=True)),
            n_negative=dispersion.n_negative,
            excluded_groups=list(dispersion.excluded_groups),
        )
    output.write(*tables, *report_writers)
    return output.extend_summary(dataset.summarize(*summary), _FILES)


def _build_test_row(name: str, result: "GroupTest") -> dict[str, Any]:
    between, within = result.degrees_of_freedom
    design = {"df_between": between, "df_within": within, "permutations": result.permutations}
    sums = {"ss_between": result.between, "ss_within": result.within}
    return {"test": name, **designs.get_statistics(result, _STATISTICS), **design, **sums}


def _describe_tests(result: "GroupTest", tests: list[dict], pairs: list[dict]) -> list[str]:
    def describe_row(row: dict[str, Any]) -> str:
        if row["statistic"] is None:
            return "too few objects: each group has one"
        if row["p_value"] is None and result.permutations:
            return f"{designs.format_statistics(row)}; no p: it needs two groups of two or more"
        return designs.format_statistics(row)

    n, count = sum(result.sizes), len(result.groups)
    lines = [f"Objects: {n:,}. Groups: {count:,}. {designs.describe_permutations(result)}"]
    for test in tests:
        lines.append(f"{test['test'].upper()}: {describe_row(test)}")
        lines += [
            f"  {pair['group_a']} and {pair['group_b']}: {describe_row(pair)}"
            for pair in pairs
            if pair["test"] == test["test"]
        ]
    return lines


def _describe_dispersions(result: "Permdisp") -> list[str]:
    rows = zip(result.dispersions, result.groups, result.sizes, strict=True)
    ranked = [f"{name} {mean:.5g}" for mean, name, size in sorted(rows)[::-1] if size > 1]
    listed = ranked if len(ranked) <= 8 else [*ranked[:4], "...", *ranked[-3:]]
    lines = [f"Mean distance to the {result.center}, most dispersed first: {', '.join(listed)}."]
    if result.excluded_groups:
        lines.append(
            "Groups of one object, which PERMDISP's p leaves out: "
            f"{format_names(result.excluded_groups)}."
        )
    if result.n_negative:
        lines.append(
            f"Negative squared distances to a {result.center}: {result.n_negative:,} of "
            f"{sum(result.sizes):,}. PERMDISP takes them as 0."
        )
    return lines
