"""gpu-pe affine and gpu-pe groups."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import f_oneway

from gpu_pe.analysis.permanova import permanova
from gpu_pe.analysis.permdisp import permdisp
from gpu_pe.cli.main import main
from tests.spaces import assert_close

IDS = ["001", "1e5", "c", "d", "e", "f", "g"]
X = np.array([0.0, 1, 2, 6, 8, 13, 20])
DISTANCES = abs(X[:, None] - X)
SITES = ["gut"] * 3 + ["=skin"] * 3 + ["tongue"]
BLOCKS = list("1212121")


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(DISTANCES, IDS, IDS).to_csv("d.tsv", sep="\t")
    write_mapping([*zip(IDS, SITES, BLOCKS, strict=True), ("unused", "", "")][::-1])


def write_mapping(rows):
    lines = ["#SampleID\tsite\tblock", "#q2:types\tcategorical\tcategorical", *map("\t".join, rows)]
    Path("map.tsv").write_text("\n".join(lines) + "\n")


@pytest.fixture
def run_command(capsys):
    def run_line(command):
        status, output = main([*command.split(), "--json"]), capsys.readouterr()
        return output.err if status else json.loads(output.out)

    return run_line


def read_output(name):
    return pd.read_csv(f"out/{name}.tsv", sep="\t", dtype={"id": str}, index_col=0)


GROUPS = "groups d.tsv --metadata map.tsv --column site -o out"


def test_groups_match_the_functions(run_command, backend):
    summary = run_command(
        f"{GROUPS} --strata block --pairwise --permutations 49 --seed 2 --backend {backend}"
    )
    assert summary["groups"] == {"=skin": 3, "gut": 3, "tongue": 1}
    for test in permanova, permdisp:
        expected, name = (
            test(DISTANCES, SITES, 49, strata=BLOCKS, pairwise=True, seed=2),
            test.__name__,
        )
        assert summary[name]["p_value"] == read_output("tests").p_value[name] == expected.p_value
        assert read_output("tests").statistic[name] == pytest.approx(expected.statistic)
        adjusted = [pair.adjusted_p_value for pair in expected.pairwise]
        np.testing.assert_allclose(read_output("pairwise").adjusted_p_value[name], adjusted, 1e-15)
    objects = read_output("objects")
    assert (list(objects.index), objects.group["d"]) == (IDS, "'=skin")
    assert_close(objects.squared_distance, [1, 0, 1, 9, 1, 16, 0], 1e-13)
    assert run_command(f"{GROUPS} --permutations 0")["permanova"]["p_value"] is None
    assert read_output("pairwise").empty  # nothing is left of the earlier run


def test_text_summary_and_infinite_statistic(run_command, capsys):
    write_mapping(zip(IDS, "aabbcde", BLOCKS, strict=True))
    assert run_command(f"{GROUPS} --pairwise")["permdisp"]["statistic"] == "inf"
    assert main([*GROUPS.split()[:-2], "--pairwise"]) == 0
    text = capsys.readouterr().out
    assert "PERMDISP: F = inf" in text
    assert "d and e: too few objects" in text


@pytest.mark.parametrize(
    ("matrix", "labels", "column", "expected"),
    [
        ("hapmap_square.mdist", "hapmap_populations.tsv", "population", (38.11357, 0.046833)),
        (
            "moving_pictures.lsmat.tsv",
            "moving_pictures_metadata.tsv",
            "BodySite",
            (9.80008, 17.7275),
        ),
        ("dune_bray_mothur.lt.dist", "dune_env.csv", "Management", (2.767243, 3.868699)),
        ("varespec_bray.txt", "varespec_groups.tsv", "grazing", (7.581857, 5.810747)),
    ],
)
def test_real_files(run_command, data, matrix, labels, column, expected):
    summary = run_command(
        f"groups {data}/matrices/{matrix} --metadata {data}/labels/{labels} --column {column}"
    )
    actual = summary["permanova"]["statistic"], summary["permdisp"]["statistic"]
    assert actual == pytest.approx(expected, rel=2e-5)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ([], "missing from map.tsv: 'g'"),
        ([("g", "gut", "1"), ("g", "gut", "1")], "'g' is repeated"),
        ([("g", "", "1")], "no label for 1 of 7 objects: 'g'"),
        ([("g", "NA", "1")], "if 'NA' is the name of a group, give --keep-na"),
    ],
)
@pytest.mark.parametrize("command", ["groups", "affine"])
def test_bad_labels(run_command, command, last, message):
    write_mapping([*zip(IDS[:-1], SITES, BLOCKS, strict=False), *last])
    line = GROUPS.replace("groups", command)
    assert message in run_command(line)
    assert not Path("out").exists()
    if "keep-na" in message:
        assert isinstance(run_command(f"{line} --keep-na"), dict)


def test_a_matrix_without_ids_is_not_joined_by_position(run_command):
    np.save("d.npy", DISTANCES)
    assert "has no IDs to join map.tsv by" in run_command(GROUPS.replace("d.tsv", "d.npy"))
    assert "choose a column of map.tsv" in run_command("groups d.tsv --metadata map.tsv")
    Path("w.csv").write_text("id,w\n" + "".join(f"{i},{int(i == 5)}\n" for i in range(6, -1, -1)))
    run_command("affine d.npy --weights w.csv -o out")
    assert_close(read_output("squared_distances").w, (X - X[5]) ** 2, 1e-14)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_weights_in_either_orientation_and_any_order(run_command, backend, is_transposed):
    rows = [[0.333333] * 3 + [0] * 4, [-1, 0, 0, 0, 0, 0, 2]]
    weights = pd.DataFrame(rows, ["third", "beyond"], IDS).iloc[:, ::-1]
    (weights.T if is_transposed else weights).to_csv("w.csv")
    assert (
        run_command(f"affine d.tsv --weights w.csv -o out --backend {backend}")["combinations"] == 2
    )
    result = read_output("squared_distances")
    assert (list(result.index), list(result.columns)) == (IDS, ["third", "beyond"])
    assert_close(result.to_numpy(), (X[:, None] - [1, 40]) ** 2, 1e-14)
    run_command("affine d.tsv --weights w.csv --between -o out")
    assert read_output("between").third["beyond"] == pytest.approx(39**2)


def test_rounded_weights_that_cancel_stay_as_precise_as_they_were_printed(run_command):
    pd.DataFrame({"w": [-99.333, 50.167, 50.167, 0, 0, 0, 0]}, IDS).to_csv("w.csv")
    run_command("affine d.tsv --weights w.csv -o out")
    assert_close(read_output("squared_distances").w, (X - 150.5) ** 2, 2e-5)


def test_nearest_centroids_of_new_objects(run_command):
    new = np.array([3.0, 18])
    pd.DataFrame(abs(new[:, None] - X), ["p", "q"], IDS).iloc[:, ::-1].to_csv("new.csv")
    pd.DataFrame({"x": X}, IDS).to_csv("x.csv")
    pd.DataFrame({"x": new}, ["p", "q"]).to_csv("y.csv")
    for source in "d.tsv --new new.csv", "x.csv --metric cityblock --new y.csv":
        run_command(f"affine {source} --metadata map.tsv --column site --nearest -o out")
        result = read_output("nearest")
        assert result.nearest.to_dict() == {"p": "gut", "q": "tongue"}
        assert_close(result.squared_distance, [4, 4], 1e-13)


@pytest.mark.parametrize(
    ("ids", "weights", "message"),
    [
        (IDS, [0.5, 0.4, 0, 0, 0, 0, 0], "the combination 'w' sums to 0.9;"),
        (IDS, [0.333, 0.333, 0.331, 0, 0, 0, 0], "sums to 0.997;"),
        (IDS[:-1], [1, 0, 0, 0, 0, 0], "missing from w.csv: 'g'"),
        ([*IDS, "c"], [1, 0, 0, 0, 0, 0, 0, 0], "'c' is repeated"),
        ([*IDS, "h"], [0.5, 0, 0, 0, 0, 0, 0, 0.5], "lack IDs that have weights: 'h'"),
    ],
)
def test_bad_weights(run_command, ids, weights, message):
    pd.DataFrame({"w": weights}, ids).to_csv("w.csv", index_label="id")
    assert message in run_command("affine d.tsv --weights w.csv -o out")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give either --weights"),
        ("--weights w.npy", "has no IDs by which to join"),
        ("--weights w.npy --column site", "--column names the groups"),
        ("--weights w.npy --between --nearest", "cannot be used with --between"),
    ],
)
def test_bad_options(run_command, flags, message):
    np.save("w.npy", np.eye(7))
    assert message in run_command(f"affine d.tsv {flags} -o out")


def test_groups_from_the_classes_of_a_ucr_file(run_command):
    classes = [1, 1, 1, 2, 2, 2, 3]
    np.savetxt("s_TRAIN.tsv", np.c_[classes, X, np.zeros(7)], "%g", "\t")
    summary = run_command("groups s_TRAIN.tsv --metric euclidean")
    assert summary["groups"] == {"1": 3, "2": 3, "3": 1}
    assert summary["permanova"]["statistic"] == pytest.approx(
        f_oneway(X[:3], X[3:6], X[6:]).statistic
    )
    summary = run_command("affine s_TRAIN.tsv --metric euclidean -o out")
    assert_close(read_output("squared_distances"), (X[:, None] - [1, 9, 20]) ** 2, 1e-12)
    assert (summary["objects"], summary["combinations"], summary["backend"]) == (7, 3, "cpu")
    assert "--strata names a column" in run_command(
        "groups s_TRAIN.tsv --metric euclidean --strata b"
    )
    assert "d.tsv holds no classes" in run_command("groups d.tsv")


@pytest.mark.parametrize(
    "command", ["embed", "cluster -k 2", "affine --metadata map.tsv --column site"]
)
def test_a_dry_run_needs_no_output(run_command, command):
    assert run_command(f"{command} d.tsv --dry-run")["objects"] == 7
    with pytest.raises(SystemExit):
        run_command(f"{command} d.tsv")


def test_transposed_feature_table_is_reported(capsys):
    Path("x.csv").write_text(",p,q,r\nmoss,1,2,3\nfern,4,5,7\n")
    Path("y.csv").write_text("id,site\np,a\nq,a\nr,b\n")
    assert main(["groups", "x.csv", "--metric", "braycurtis", "--metadata", "y.csv"]) == 1
    assert "--objects-in columns" in capsys.readouterr().err
