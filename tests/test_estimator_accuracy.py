"""The estimators on real data, against published and reference errors."""

import json

import numpy as np
import pytest

from gpu_pe import InputError
from gpu_pe.estimators import KreinSVC, NearestCentroid, SupportObjectSVC
from gpu_pe.geometry.pairwise import pairwise_distances
from gpu_pe.io.objects import read_objects
from gpu_pe.io.tables import read_table


def read_series_split(data, name, suffix):
    train, test = (
        read_objects(data / "timeseries" / f"{name}_{part}.{suffix}") for part in ("TRAIN", "TEST")
    )
    return train, train.classes, test, np.array(test.classes)


def test_krein_on_gunpoint(data):
    train, y, test, expected = read_series_split(data, "GunPoint", "txt")
    model = KreinSVC(metric="dtw").fit(train, y)
    assert (model.predict(test) == expected).sum() >= 140
    assert abs(model.decision_function(test)).min() > 1e-3  # so rounding cannot change the count
    with pytest.raises(InputError, match="KreinSVC"):
        SupportObjectSVC(metric="dtw").fit(train, y)


@pytest.mark.parametrize(("name", "suffix"), [("GunPoint", "txt"), ("ItalyPowerDemand", "ts")])
def test_centroid_errors_on_series(data, backend, name, suffix):
    train, y, test, expected = read_series_split(data, name, suffix)
    reference = json.loads((data / "reference" / "timeseries_dtw.json").read_text())[name]
    distances, queries = (
        pairwise_distances(x, train, metric="dtw", backend="cpu") for x in (train, test)
    )
    predicted = NearestCentroid(backend=backend).fit(distances, y).predict(queries)
    assert (predicted != expected).sum() == reference["errors_nearest_centroid"]


def test_centroid_errors_on_globins(data):
    sequences = read_objects(data / "proteins" / "globins630.fasta")
    table = read_table(data / "labels" / "globins630_families.tsv")
    y, split = (np.array(table.column(name, sequences.ids)) for name in ("family", "split"))
    train, test = np.flatnonzero(split == "train"), np.flatnonzero(split == "test")
    model = NearestCentroid("levenshtein").fit(sequences.take(train), y[train])
    reference = json.loads((data / "reference" / "globins_levenshtein.json").read_text())["split"]
    errors = (model.predict(sequences.take(test)) != y[test]).sum()
    assert errors == reference["errors_nearest_centroid"]
