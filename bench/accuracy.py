"""Prints the manual's table of accuracy, or the cross-validation behind the SVMs' defaults.

    python -m bench.accuracy DATA [UCR_TRAIN_FILE ...] [--defaults]

DATA holds proteins/globins630.fasta, labels/globins630_families.tsv (columns family and split) and
any timeseries/*_TRAIN.*. Each series file, with its _TEST file, adds a set under DTW.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.model_selection import GridSearchCV, RepeatedStratifiedKFold, cross_val_score
from sklearn.svm import SVC

import gpu_pe
from gpu_pe.estimators import KreinSVC, NearestCentroid, RelationalSVC

PENALTIES = 1, 3, 10, 30, 100, 300


def load_data_sets(directory, extra_files):
    """Yield a name, the training objects and classes, the test ones, and the metric."""
    for path in [*sorted((directory / "timeseries").glob("*_TRAIN.*")), *extra_files]:
        test_path = path.with_name(path.name.replace("_TRAIN", "_TEST"))
        train, test = gpu_pe.read_objects(path), gpu_pe.read_objects(test_path)
        yield path.name.partition("_TRAIN")[0], train, train.classes, test, test.classes, "dtw"
    globins = gpu_pe.read_objects(directory / "proteins" / "globins630.fasta")
    table = gpu_pe.read_table(directory / "labels" / "globins630_families.tsv")
    y, split = (np.array(table.column(name, globins.ids)) for name in ("family", "split"))
    a, b = np.flatnonzero(split == "train"), np.flatnonzero(split == "test")
    yield "Globins", globins.take(a), y[a], globins.take(b), y[b], "levenshtein"
    x, y = load_digits(return_X_y=True)
    yield "Digits", x[:300], y[:300], x[300:], y[300:], "cityblock"
    x, y = load_breast_cancer(return_X_y=True)
    yield "Breast cancer", x[::2], y[::2], x[1::2], y[1::2], "canberra"


def predict_by_svc(distances, y, queries):
    """scikit-learn's SVC on the commonality, with its defaults and with C cross-validated."""
    squares = distances**2
    means, mean = squares.mean(0), squares.mean()

    def build_kernel(s):
        return (s.mean(1, keepdims=True) + means - s - mean) / 2

    plain = SVC(kernel="precomputed")
    tuned = GridSearchCV(plain, {"C": [0.1, *PENALTIES]}).fit(build_kernel(squares) / mean, y)
    return plain.fit(build_kernel(squares), y).predict(build_kernel(queries**2)), tuned.predict(
        build_kernel(queries**2) / mean
    )


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells):
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_accuracy(sets):
    models = KreinSVC(), RelationalSVC(), NearestCentroid()
    names = [f"`{type(model).__name__}`" for model in models]
    print_header("Data", "Metric", "Train", "Test", "1-NN", "SVC", "SVC, tuned", *names)
    for name, train, y, test, expected, metric in sets:
        distances, y = gpu_pe.pairwise_distances(train, metric=metric), np.array(y)
        queries = gpu_pe.pairwise_distances(test, train, metric=metric)
        predictions = [y[queries.argmin(1)], *predict_by_svc(distances, y, queries)]
        predictions += [model.fit(distances, y).predict(queries) for model in models]
        correct_counts = [
            int((prediction == np.array(expected)).sum()) for prediction in predictions
        ]
        cells = [
            f"**{count}**" if count == max(correct_counts) else count for count in correct_counts
        ]
        print_row(name, metric, len(y), len(expected), *cells)


def print_default_grid(sets):
    """Mean accuracy over the sets, by cross-validation on their training parts alone."""
    divisors, scores = {"all axes": 1, "half": 2, "a quarter": 4}, []
    for _, train, y, _, _, metric in sets:
        distances, y = gpu_pe.pairwise_distances(train, metric=metric), np.array(y)
        folds = RepeatedStratifiedKFold(n_repeats=6 if len(y) <= 100 else 1, random_state=0)
        sizes = [len(y) * 4 // 5 // divisor for divisor in divisors.values()]
        models = [KreinSVC(C, n_components=k) for k in sizes for C in PENALTIES]
        models += [RelationalSVC(C) for C in PENALTIES]
        scores.append([cross_val_score(model, distances, y, cv=folds).mean() for model in models])
    print_header("C", *PENALTIES)
    names = [*(f"`KreinSVC`, {name}" for name in divisors), "`RelationalSVC`"]
    for name, row in zip(names, np.mean(scores, 0).reshape(len(names), -1), strict=True):
        print_row(name, *(f"{100 * score:.1f}" for score in row))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("extra_files", type=Path, nargs="*")
    parser.add_argument("--defaults", action="store_true")
    args = parser.parse_args()
    print_table = print_default_grid if args.defaults else print_accuracy
    print_table(load_data_sets(args.data, args.extra_files))
