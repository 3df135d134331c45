"""``gpu-pe classify`` and ``gpu-pe cluster``."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest

from gpu_pe.cli.main import main
from gpu_pe.estimators import KreinSVC
from tests.spaces import compute_minkowski, make_points

IDS = [f"{i:03}" for i in range(36)]
CLASSES = np.array(["ash", "oak", "=elm"] * 12)
X = make_points(36) + 6 * np.eye(3, 5)[np.arange(36) % 3]


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_matrix(compute_minkowski(X, p=2))
    pd.DataFrame(X, IDS, list("abcde")).to_csv("x.csv")
    save_labels(dict(zip(IDS[:33], [*CLASSES[:30], "", "", ""], strict=True)))


def save_matrix(values):
    pd.DataFrame(values, IDS, IDS).to_csv("d.csv")


def save_labels(classes):
    pd.Series(classes, name="tree")[::-1].rename_axis("id").to_csv("labels.csv")


def run_command(capsys, command):
    assert main([*command.split(), "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


def read_output(name):
    table = pd.read_csv(f"out/{name}.tsv", sep="\t", dtype=str).set_index("id")
    return table.replace("'=elm", "=elm")


@pytest.mark.parametrize("model", ["krein", "support", "relational", "centroid"])
@pytest.mark.parametrize(
    "source", ["d.csv --metadata labels.csv", "x.csv --metadata labels.csv --metric euclidean"]
)
def test_classify(capsys, model, source):
    fields = run_command(capsys, f"classify {source} --model {model} -o out")
    assert (fields["labelled"], fields["unlabelled"], fields["accuracy"]) == (30, 6, 1)
    assert read_output("predictions").predicted.to_dict() == dict(
        zip(IDS[30:], CLASSES[30:], strict=True)
    )


def test_accuracy_is_held_out(capsys, backend):
    distances, y = compute_minkowski(make_points(36)), CLASSES[:30]
    save_matrix(distances)
    fields = run_command(
        capsys, f"classify d.csv --metadata labels.csv --folds 3 -C 50 -o out --backend {backend}"
    )
    table = read_output("cross_validation")
    assert pd.crosstab(table.fold, table.label).isin([3, 4]).all(axis=None)
    for fold in "123":
        train, test = np.flatnonzero(table.fold != fold), np.flatnonzero(table.fold == fold)
        rows, model = distances[test][:, train], KreinSVC(50)
        model.fit(distances[train][:, train], y[train])
        assert table.predicted.iloc[test].tolist() == model.predict(rows).tolist()
        assert table.nearest_neighbour.iloc[test].tolist() == y[train][rows.argmin(1)].tolist()
    assert fields["accuracy"] == (table.predicted == y).mean() < 0.6
    assert fields["nearest_neighbour_accuracy"] == (table.nearest_neighbour == y).mean()


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (compute_minkowski(X, p=2) ** 2, "--squared --model support"),
        (compute_minkowski(X, p=2).round(4), "--model support"),
        (X @ X.T, "--similarities --model support"),
        (compute_minkowski(X, X + 0.3), "--model relational"),
        (compute_minkowski(X), "--landmarks 12 --folds 100"),
    ],
)
def test_other_kinds_of_matrix(capsys, values, options):
    save_matrix(values)
    assert (
        run_command(capsys, f"classify d.csv --metadata labels.csv {options} -o out")["accuracy"]
        == 1
    )
    assert read_output("predictions").predicted.tolist() == CLASSES[30:].tolist()


@pytest.mark.parametrize("sign", [1, -1])
def test_nearest_neighbour_under_distances_and_similarities(capsys, sign):
    save_matrix(np.exp(sign * compute_minkowski(X) / 10))
    fields = run_command(capsys, "classify d.csv --metadata labels.csv --model relational")
    assert fields["nearest_neighbour_accuracy"] == 1


def test_classes_inside_a_series_file(capsys):
    np.savetxt("Walk_TRAIN.txt", np.c_[np.arange(36) % 3, X])
    assert main(["classify", "Walk_TRAIN.txt", "--metric", "dtw", "--window", "0"]) == 0
    text = capsys.readouterr().out
    assert "36, in 3 classes" in text
    assert text.count("100.0%  (36 of 36)") == 2


@pytest.mark.parametrize("model", ["krein", "support", "relational", "centroid"])
@pytest.mark.parametrize("source", ["d.csv", "x.csv --metric euclidean"])
def test_new_objects(capsys, model, source):
    new = pd.read_csv(source.split()[0], dtype={"Unnamed: 0": str}, index_col=0)
    new.iloc[-3:, ::-1].set_axis(list("pqr")).to_csv("new.csv")
    command = f"classify {source} --metadata labels.csv --model {model} --new new.csv -o out"
    assert run_command(capsys, command)["new_objects"] == 3
    assert read_output("new_predictions").predicted.to_dict() == dict(
        zip("pqr", CLASSES, strict=False)
    )


def test_a_test_set_is_scored(capsys, data):
    files = f"{data}/timeseries/GunPoint"
    fields = run_command(capsys, f"classify {files}_TRAIN.txt --metric dtw --new {files}_TEST.txt")
    assert (fields["new_objects"], fields["new_accuracy"], fields["files"]) == (150, 140 / 150, [])


def test_na_label_needs_an_option(capsys):
    save_labels(dict(zip(IDS, np.where(CLASSES == "oak", "NA", CLASSES), strict=True)))
    assert main(["classify", "d.csv", "--metadata", "labels.csv"]) == 1
    assert "--unlabelled 'NA'" in capsys.readouterr().err
    assert (
        run_command(capsys, "classify d.csv --metadata labels.csv --unlabelled NA")["unlabelled"]
        == 12
    )
    assert (
        run_command(capsys, "classify d.csv --metadata labels.csv --keep-na -o out")["classes"][
            "NA"
        ]
        == 12
    )
    assert read_output("predictions").empty


def test_ids_that_do_not_match_are_named(capsys):
    save_labels(dict(zip(["0", *IDS[1:]], CLASSES, strict=True)))
    assert main(["classify", "d.csv", "--metadata", "labels.csv"]) == 0
    assert "has '0', but lacks '000'" in capsys.readouterr().err
    save_labels({"a": "ash", "b": "oak"})
    assert main(["classify", "d.csv", "--metadata", "labels.csv"]) == 1
    assert "no ID of d.csv has a label" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("classify d.csv", "holds no classes"),
        ("classify d.csv --metadata x.csv", "--column"),
        ("classify d.csv --column tree", "give that with --metadata"),
        ("classify d.csv --metadata x.csv --column a --categorical", "two classes of two objects"),
        ("classify d.csv --metadata labels.csv --folds 1", "folds"),
        ("classify d.csv --metadata labels.csv --model centroid -C 1", "-C does not apply"),
        (
            "classify x.csv --metadata labels.csv --metric cityblock --model support",
            "--model krein",
        ),
        ("classify x.csv --metadata labels.csv", "not square"),
        ("cluster d.csv -k 37", "only 36 objects"),
    ],
)
def test_errors_leave_no_output(capsys, tmp_path, command, message):
    assert main([*command.split(), "-o", "out"]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["classify d.csv --metadata labels.csv", "cluster d.csv -k 3"])
def test_dry_run_command(capsys, tmp_path, command):
    assert run_command(capsys, f"{command} -o out --dry-run")["backend"] == "cpu"
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("source", ["d.csv", "x.csv --metric euclidean"])
def test_cluster(capsys, source):
    fields, table = run_command(capsys, f"cluster {source} -k 3 -o out"), read_output("clusters")
    assert table.cluster.to_dict() == dict(zip(IDS, "123" * 12, strict=True))
    centroids = X.reshape(12, 3, 5).mean(0)[np.arange(36) % 3]
    expected = ((X - centroids) ** 2).sum(1)
    np.testing.assert_allclose(table.squared_distance.astype(float), expected)
    assert (fields["sizes"], fields["inertia"]) == ([12] * 3, pytest.approx(expected.sum()))


@pytest.mark.parametrize(
    "command", ["project model {}", "classify s_TRAIN.txt --metric dtw --new {}"]
)
def test_distances_are_rejected_as_query_series(capsys, command):
    np.savetxt("s_TRAIN.txt", np.c_[np.arange(12) % 2, make_points(12, 7)])
    assert main(shlex.split("distances s_TRAIN.txt --metric dtw -o all.npy")) == 0
    assert main(shlex.split("embed s_TRAIN.txt --metric dtw -o model")) == 0
    np.save("some.npy", np.load("all.npy")[:3])
    assert main([*command.format("some.npy").split(), "-o", "refused"]) == 1
    assert "look like distances to the 12 known series" in capsys.readouterr().err


def test_series_without_classes_keep_their_first_value(capsys):
    np.savetxt("s_TEST.txt", make_points(12, 7))
    assert main(shlex.split("cluster s_TEST.txt --metric dtw -k 2 -o out")) == 1
    assert "the first column holds values" in capsys.readouterr().err
