"""Cross-validate a classifier beside 1-NN, and predict the objects that have no label.

The classes come from --metadata, or from a UCR or .ts file itself. An object is unlabelled if the
table lacks its ID or its cell is empty. With -o, writes cross_validation.tsv and predictions.tsv,
and for --new, new_predictions.tsv.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpu_pe.cli import options
from gpu_pe.cli.inputs import open_dataset
from gpu_pe.cli.outputs import OutputFiles, Summary
from gpu_pe.errors import InputError

if TYPE_CHECKING:
    from gpu_pe.estimators.evaluation import Evaluation

_MODELS = {
    "krein": "KreinSVC",
    "support": "SupportObjectSVC",
    "relational": "RelationalSVC",
    "centroid": "NearestCentroid",
}
_QUERY_FILE = "new_predictions.tsv"


def configure_parser(parser: ArgumentParser) -> None:
    options.add_input_options(parser)
    options.add_labels(parser)
    parser.add_argument("--unlabelled", metavar="TEXT", help="a cell that means no class, as NA")
    parser.add_argument(
        "--new", type=Path, metavar="FILE", help="also predict new objects, given as to project"
    )
    parser.add_argument(
        "--model",
        choices=_MODELS,
        default="krein",
        help="krein (the default) and centroid take any distances; support, proto-Euclidean ones; "
        "relational, any comparisons",
    )
    parser.add_argument("-C", type=float, help="an SVM's cost of a margin error")
    parser.add_argument("--landmarks", type=int, metavar="L", help="for krein (default: 2000)")
    parser.add_argument(
        "--folds", type=int, default=5, metavar="N", help="of the cross-validation (default: 5)"
    )
    options.add_output(parser, required=False)
    options.add_options(parser, "seed")


def run_command(args: Namespace) -> Summary:
    from gpu_pe.cli.reading import read_queries
    from gpu_pe.estimators.evaluation import Evaluation, build_evaluation_job

    model, names = _build_model(args), ["cross_validation.tsv", "predictions.tsv"]
    output = OutputFiles(args, names + [_QUERY_FILE] * bool(args.new))
    with open_dataset(args) as dataset:
        matrix, labels = dataset.input, dataset.metadata.get_classes()
        if args.new:
            queries, query_ids = read_queries(args.new, matrix.metric, args)
        if args.dry_run:
            job = build_evaluation_job(matrix, sum(map(bool, labels)), args.folds)
            return dataset.summarize_plan(job)
        evaluation = Evaluation(model, matrix, labels, args.folds, args.seed)
        by_model, by_neighbor = evaluation.cross_validate()
        summary = dataset.summarize(*_describe_accuracy(args, evaluation, by_model, by_neighbor))
        ids = matrix.ids or tuple(map(str, range(matrix.n)))
        tables: list[dict[str, Any]] = [
            {
                "id": [ids[index] for index in evaluation.labelled],
                "label": evaluation.labels.tolist(),
                "predicted": by_model.tolist(),
                "nearest_neighbour": by_neighbor.tolist(),
                "fold": evaluation.folds + 1,
            },
            {
                "id": [ids[index] for index in evaluation.unlabelled],
                "predicted": evaluation.predict_unlabelled(),
            },
        ]
        if args.new:
            predictions = evaluation.predict_queries(queries)
            tables.append({"id": query_ids or range(len(predictions)), "predicted": predictions})
            summary = _add_query_accuracy(summary, predictions, getattr(queries, "classes", None))
    output.write(*tables)
    if args.output is None and (args.new or len(evaluation.unlabelled)):
        summary = summary.extend("Give -o DIR for the predictions.")
    return output.extend_summary(summary, [_QUERY_FILE])


def _build_model(args: Namespace) -> Any:
    from gpu_pe import estimators

    model = getattr(estimators, _MODELS[args.model])()
    for name, flag in ("C", "-C"), ("landmarks", "--landmarks"):
        if (value := getattr(args, name)) is not None:
            if name not in model.get_params():
                raise InputError(f"{flag} does not apply to --model {args.model}")
            model.set_params(**{name: value})
    return model.set_params(random_state=args.seed) if args.model == "krein" else model


def _describe_accuracy(
    args: Namespace, evaluation: "Evaluation", by_model: Any, by_neighbor: Any
) -> Summary:
    import numpy as np

    labels, unlabelled_count = evaluation.labels, len(evaluation.unlabelled)
    n, fold_count = len(labels), int(evaluation.folds.max()) + 1
    classes, sizes = np.unique(labels, return_counts=True)
    correct = {
        _MODELS[args.model]: int((by_model == labels).sum()),
        "1-NN": int((by_neighbor == labels).sum()),
        "largest class": int(sizes.max()),
    }
    lines = [
        f"Labelled objects: {n:,}, in {len(classes):,} classes. Unlabelled: {unlabelled_count:,}. "
        f"Backend: {evaluation.backend}.",
        f"Accuracy, by {fold_count}-fold cross-validation:",
        *(f"  {name:<17}{count / n:7.1%}  ({count:,} of {n:,})" for name, count in correct.items()),
    ]
    keys = "accuracy", "nearest_neighbour_accuracy", "largest_class_share"
    fields = {
        "objects": n + unlabelled_count,
        "model": _MODELS[args.model],
        "classes": dict(zip(classes.tolist(), sizes.tolist(), strict=True)),
        "labelled": n,
        "unlabelled": unlabelled_count,
        "folds": fold_count,
        **{key: count / n for key, count in zip(keys, correct.values(), strict=True)},
        "backend": evaluation.backend,
    }
    return Summary("\n".join(lines), fields)


def _add_query_accuracy(
    summary: Summary, predictions: list[str], classes: Sequence[str] | None
) -> Summary:
    """A UCR or .ts file has its own classes, against which the predictions are scored."""
    m, accuracy = len(predictions), None
    line = f"New objects: {m:,}."
    if classes:
        correct_count = sum(a == b for a, b in zip(classes, predictions, strict=True))
        accuracy = correct_count / m
        line += f" Accuracy on their own classes: {accuracy:.1%} ({correct_count:,} of {m:,})."
    return summary.extend(line, new_objects=m, new_accuracy=accuracy)
