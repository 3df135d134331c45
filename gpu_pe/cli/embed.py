"""Compute signed coordinates from distances.

Writes coordinates.tsv, eigenvalues.tsv, residuals.tsv, and model.npz for `gpu-pe project`.
"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from gpu_pe.cli import options, reporting
from gpu_pe.cli.inputs import open_dataset
from gpu_pe.cli.outputs import POINT_FILES, OutputFiles, Summary, build_point_tables
from gpu_pe.errors import InputError

if TYPE_CHECKING:
    from gpu_pe.geometry.embedding import Embedding

_MAX_PRINTED_AXES = 10
_OPTIONAL_FILES = (
    "residuals.tsv",
    "model.npz",
    "ordination.txt",
    "signatures.tsv",
    *reporting.REPORT_FILES,
)


def configure_parser(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-k",
        "--n-components",
        type=_parse_axis_count,
        default=10,
        metavar="N|all",
        help="how many axes to keep (default: 10)",
    )
    options.add_output(parser)
    parser.add_argument(
        "--select",
        choices=["magnitude", "positive"],
        default="magnitude",
        help="the axes of largest magnitude (the default), or the largest positive, as in PCoA",
    )
    parser.add_argument("--center", metavar="ID", help="put this object at the origin")
    parser.add_argument(
        "--correction",
        choices=["clip", "flip", "lingoes", "cailliez"],
        help="make the space Euclidean (default: keep the negative axes)",
    )
    parser.add_argument(
        "--tol", type=float, help="the solver's tolerance (default: 1e-8; float32: 1e-5)"
    )
    parser.add_argument(
        "--ordination", action="store_true", help="also write ordination.txt, for QIIME 2"
    )
    options.add_options(parser, "landmarks", "seed")
    options.add_metadata(parser, "; implies --report, unless it is only for --where")
    parser.add_argument(
        "--color", "--column", metavar="NAME", help="the column that colours the points"
    )
    reporting.add_options(parser, has_color=True)
    options.add_input_options(parser)


def run_command(args: Namespace) -> Summary:
    from gpu_pe.geometry.embed import build_embedding_job, embed
    from gpu_pe.io.writers import write_ordination

    args.report |= args.metadata is not None and (args.color is not None or not args.where)
    report = reporting.Report(args)
    if args.axes and args.n_components and max(args.axes) > args.n_components:
        raise InputError(f"--axes has axis {max(args.axes)}, but -k keeps {args.n_components}")
    names = [*POINT_FILES, "eigenvalues.tsv", "model.npz"]
    names += ["ordination.txt"] * args.ordination + report.names
    output = OutputFiles(args, names)
    with open_dataset(args) as dataset:
        if dataset.is_stack:
            from gpu_pe.cli.embed_stack import STACK_FILES, embed_stack

            output = OutputFiles(args, STACK_FILES)
            return output.extend_summary(embed_stack(dataset.data, output, args), _OPTIONAL_FILES)
        report.read_dataset(dataset)
        if args.dry_run:
            job = build_embedding_job(dataset.input, args.n_components, args.landmarks)
            return dataset.summarize_plan(job)
        is_index = dataset.data.ids is None and args.center is not None and args.center.isdecimal()
        embedding = embed(
            dataset.input,
            args.n_components,
            select=args.select,
            center=int(args.center) if is_index else args.center,
            correction=args.correction,
            landmarks=args.landmarks,
            tol=args.tol,
            seed=args.seed,
        )
        if args.percent_identity:
            reference = replace(embedding.projector.reference, from_identities=True)
            embedding = replace(
                embedding, projector=replace(embedding.projector, reference=reference)
            )
        contents: list[Any] = build_point_tables(embedding, embedding.residuals)
        contents += [_tabulate_axes(embedding), embedding.save]
        if args.ordination:
            contents.append(partial(write_ordination, embedding))
        contents += report.build_writers(embedding, dataset.input)
    output.write(*contents)
    summary = dataset.summarize("\n".join(_describe_embedding(embedding)), _build_fields(embedding))
    return output.extend_summary(summary, _OPTIONAL_FILES)


def _parse_axis_count(text: str) -> int | None:
    if text != "all" and not (text.isdecimal() and int(text)):
        raise ArgumentTypeError(f"must be a positive integer or 'all', not {text!r}")
    return None if text == "all" else int(text)


def _tabulate_axes(result: "Embedding") -> dict[str, Any]:
    return {
        "axis": result.axis_names,
        "eigenvalue": result.eigenvalues,
        "explained": result.explained,
        "explained_trace": result.explained_trace,
    }


def _describe_embedding(result: "Embedding") -> list[str]:
    (n, k), signature = result.coordinates.shape, result.signature
    lines = [
        f"Objects: {n:,}. Axes kept: {k:,}. Signature: {signature}. Backend: {result.backend}."
    ]
    if not signature.exact:
        lines.append("Axes of either sign may lie beyond those kept; see `gpu-pe diagnose`.")
    if k:
        lines.append(
            f"{'axis':<16}{'eigenvalue':>16}  proportion of the trace  of the squared norm"
        )
    names, values = result.axis_names[:_MAX_PRINTED_AXES], result.eigenvalues
    for name, value, of_trace, of_norm in zip(
        names, values, result.explained_trace, result.explained, strict=False
    ):
        number = f"{value:,.0f}" if 1e5 <= abs(value) < 1e12 else f"{value:,.6g}"
        note = "  (within rounding)" if abs(value) <= signature.tolerance else ""
        lines.append(f"{name:<16}{number:>16}  {of_trace:23.2%}  {of_norm:19.2%}{note}")
    if k > _MAX_PRINTED_AXES:
        lines.append(f"and {k - _MAX_PRINTED_AXES:,} more")
    if (result.eigenvalues < 0).any():
        lines.append("A difference along a negative axis is subtracted from the squared distance.")
    if result.correction:
        constant = f", with the constant {result.correction.constant:.7g}" * bool(
            result.correction.constant
        )
        lines.append(f"Correction: {result.correction.name}{constant}.")
    if landmarks := result.landmarks:
        lines.append(
            f"Approximate, from {len(landmarks.indices):,} landmarks: squared distances are off "
            f"by {landmarks.error:.1%} on {landmarks.pairs:,} sampled pairs."
        )
    return lines


def _build_fields(result: "Embedding") -> dict[str, Any]:
    return {
        "objects": len(result.coordinates),
        "axes": len(result.eigenvalues),
        "eigenvalues": result.eigenvalues.tolist(),
        "explained": result.explained.tolist(),
        "explained_trace": result.explained_trace.tolist(),
        "signature": asdict(result.signature),
        "correction": result.correction and asdict(result.correction),
        "landmark_error": result.landmarks and result.landmarks.error,
        "backend": result.backend,
        "passes": result.passes,
    }
