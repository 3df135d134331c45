"""Report the geometry of the distances.

Whether they are a metric, whether they are Euclidean, their signature, duplicate objects, and what
a number of axes loses.
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from gpu_pe.cli import options
from gpu_pe.cli.inputs import open_dataset
from gpu_pe.cli.outputs import Summary

if TYPE_CHECKING:
    from gpu_pe.analysis.diagnosis import Diagnosis


def configure_parser(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--exact",
        action="store_true",
        help="check every triple and find every eigenvalue, even above 4,096 objects",
    )
    parser.add_argument(
        "--sample", type=int, metavar="N", help="diagnose only N random objects, and read no others"
    )
    options.add_options(parser, "seed")
    options.add_input_options(parser)


def run_command(args: Namespace) -> Summary:
    from gpu_pe.analysis.diagnosis import build_diagnosis_job, diagnose

    with open_dataset(args) as dataset:
        if args.dry_run:
            return dataset.summarize_plan(
                build_diagnosis_job(dataset.input, args.exact, args.sample)
            )
        diagnosis = diagnose(dataset.input, exact=args.exact, sample=args.sample, seed=args.seed)
    return Summary(str(diagnosis), _build_fields(diagnosis))


def _build_fields(diagnosis: "Diagnosis") -> dict[str, Any]:
    """Objects are named by ID, or by index if they have none."""
    names, triangles = diagnosis.ids or range(diagnosis.n), diagnosis.triangles
    worst: dict[str, Any] | None = None
    if triangles.worst:
        worst = triangles.worst._asdict()
        worst |= {role: names[worst[role]] for role in ("first", "via", "last")}
    return {
        "objects": diagnosis.n,
        "examined": diagnosis.examined,
        "is_metric": diagnosis.is_metric,
        "is_proto_euclidean": diagnosis.is_proto_euclidean,
        "triangles": asdict(triangles) | {"triples": triangles.triples, "worst": worst},
        "signature": asdict(diagnosis.signature),
        "within_rounding": diagnosis.within_rounding,
        "negative_fraction": diagnosis.negative_fraction,
        "duplicates": [[names[i] for i in group.tolist()] for group in diagnosis.duplicates],
        "eigenvalues": diagnosis.eigenvalues.tolist(),
        "losses": diagnosis.losses.tolist(),
        "positive_losses": diagnosis.positive_losses.tolist(),
        "rounding": diagnosis.rounding,
        "backend": diagnosis.backend,
    }
