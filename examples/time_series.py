"""Classify time series under dynamic time warping, whose distances are not Euclidean.

With no file, the series are simulated.
"""

from argparse import ArgumentParser

import numpy as np
from sklearn.model_selection import train_test_split

import gpu_pe
from gpu_pe.estimators import KreinSVC, NearestCentroid, RelationalSVC


def simulate_series():
    """A plateau, a rise or a fall, of any length and at any time, in noise."""
    random = np.random.default_rng(0)
    classes, series = ["plateau", "rise", "fall"] * 40, random.normal(size=(120, 80))
    for row, name in zip(series, classes, strict=True):
        start, ramp = random.integers(5, 30), np.linspace(0, 1, random.integers(20, 45))
        row[start : start + len(ramp)] += 4 * {"plateau": 1, "rise": ramp, "fall": 1 - ramp}[name]
    return series, classes


def read_series(path):
    series = gpu_pe.read_objects(path)
    if series.classes is None:
        parser.error(f"{path} holds no classes; a UCR file has _TRAIN or _TEST in its name")
    return series, series.classes


parser = ArgumentParser(description=__doc__)
parser.add_argument("train", nargs="?", help="series with their classes, in the UCR or .ts format")
parser.add_argument("test", nargs="?", help="test series (default: a quarter of train)")
args = parser.parse_args()

series, classes = read_series(args.train) if args.train else simulate_series()
classes, distances = np.array(classes), gpu_pe.pairwise_distances(series, metric="dtw")
if args.test:
    test_series, expected = read_series(args.test)
    queries = gpu_pe.pairwise_distances(test_series, series, metric="dtw")
else:
    train, test = train_test_split(range(len(classes)), stratify=classes, random_state=0)
    distances, queries = distances[np.ix_(train, train)], distances[np.ix_(test, train)]
    classes, expected = classes[train], classes[test]

print(f"Signature: {gpu_pe.signature(distances)}")
print(f"{'1-NN':<16}{(classes[queries.argmin(1)] == expected).sum()} of {len(expected)} correct")
for model in KreinSVC(), RelationalSVC(), NearestCentroid():
    correct_count = (model.fit(distances, classes).predict(queries) == expected).sum()
    print(f"{type(model).__name__:<16}{correct_count} of {len(expected)} correct")
