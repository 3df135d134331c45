"""``--where``, ``--drop-missing``, and numeric columns in ``--metadata``."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import f_oneway

from gpu_pe.cli.main import main
from tests.spaces import assert_close

IDS = [f"s{i}" for i in range(12)]
X = np.array([0.0, 1, 3, 7, 12, 20, 21, 25, 26, 40, 41, 47])
METADATA = pd.DataFrame(
    {
        "site": ["gut", "skin"] * 4 + ["gut", "", "NA", "skin"],
        "subject": list("aaaabbbbcccc"),
        "depth": [1.5, 2.5, 4] * 4,
        "plot": [1, 2] * 6,
    },
    IDS,
)
SOURCES = ["d.csv", "d.npy", "x.csv --metric euclidean"]


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Returns the JSON summary, or the error message."""
    monkeypatch.chdir(tmp_path)
    distances = abs(X[:, None] - X)
    pd.DataFrame(distances, IDS, IDS).to_csv("d.csv")
    np.save("d.npy", distances)
    Path("d.npy.id").write_text("\n".join(IDS))
    pd.DataFrame({"x": X}, IDS).to_csv("x.csv")
    METADATA[::-1].to_csv("m.csv", index_label="id")

    def run_line(line):
        status, output = main([*line.split(), "--metadata", "m.csv", "--json"]), capsys.readouterr()
        return output.err if status else json.loads(output.out)

    return run_line


def read_output(name):
    return pd.read_csv(f"out/{name}.tsv", sep="\t", index_col=0)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("options", "gut", "skin"),
    [
        ("--drop-missing", [0, 2, 4, 6, 8], [1, 3, 5, 7, 11]),
        ("--where subject=b", [4, 6], [5, 7]),
        ("--where subject=a --where subject=c --drop-missing", [0, 2, 8], [1, 3, 11]),
        ("--where subject=b --where site=gut --where site=skin", [4, 6], [5, 7]),
    ],
)
def test_groups_of_selected_objects(run_command, source, options, gut, skin):
    summary = run_command(f"groups {source} --column site {options} -o out")
    assert summary["permanova"]["statistic"] == pytest.approx(f_oneway(X[gut], X[skin]).statistic)
    assert summary["left_out"] == 12 - len(gut + skin)
    assert list(read_output("objects").index) == [IDS[i] for i in sorted(gut + skin)]


@pytest.mark.parametrize("source", SOURCES)
def test_every_command_with_metadata_selects(run_command, source):
    summary = run_command(f"embed {source} --where subject=b -k 1 -o out")
    assert (summary["left_out"], "report.html" in summary["files"]) == (8, False)
    assert_close(abs(read_output("coordinates").axis1), abs(X[4:8] - X[4:8].mean()), 1e-12)
    summary = run_command(f"affine {source} --where subject=a --column site -o out")
    assert_close(read_output("squared_distances").gut, (X[:4] - 1.5) ** 2, 1e-12)
    assert summary["left_out"] == 8
    summary = run_command(f"classify {source} --column site --drop-missing --model relational")
    assert (summary["left_out"], summary["labelled"], summary["unlabelled"]) == (2, 10, 0)
    summary = run_command(f"groups {source} --column site --drop-missing --dry-run")
    assert (summary["left_out"], summary["objects"]) == (2, 10)


def test_selection_from_a_streamed_matrix_stays_within_the_budget(run_command):
    x = np.arange(2000.0)
    np.save("large.npy", abs(x[:, None] - x))
    pd.DataFrame({"site": np.where(x % 100 == 7, "b", "a")}).to_csv("m.csv", index_label="id")
    line = "affine large.npy --where site=a --memory 8MB --backend cpu -o out"
    run_command(line)  # imports modules, whose memory is not the job's
    tracemalloc.start()
    try:
        summary, peak_bytes = run_command(line), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    selected = x[x % 100 != 7]
    assert_close(read_output("squared_distances").a, (selected - selected.mean()) ** 2, 1e-12)
    assert summary["left_out"] == 20
    assert peak_bytes < 16e6  # half of the submatrix


def test_text_summary_counts_the_excluded_objects(run_command, capsys):
    assert main(["groups", "d.csv", "--metadata", "m.csv", "--column=site", "--drop-missing"]) == 0
    assert "Objects left out: 2 of 12." in capsys.readouterr().out


def test_objects_absent_from_the_table_are_dropped_only_on_request(run_command):
    METADATA[1:].to_csv("m.csv", index_label="id")
    line = "groups d.csv --column plot --where subject=a --where subject=b"
    assert "missing from m.csv: 's0'" in run_command(line)
    assert run_command(f"{line} --drop-missing")["left_out"] == 5


def test_selected_objects_without_ids_keep_their_row_indices(run_command):
    Path("d.npy.id").unlink()
    METADATA.reset_index(drop=True).to_csv("m.csv", index_label="id")
    run_command("embed d.npy --where subject=c --center 9 -o out")
    assert_close(abs(read_output("coordinates").axis1[[8, 9, 11]]), [14, 0, 7], 1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--drop-missing leaves them out"),
        ("--where subject=z", "subject=z matches no object; the column has 'a', 'b', 'c'"),
        ("--where age=3", "has no column 'age'"),
        ("--where subject=a --where depth=4.0", "leave 1 of 12 objects"),
    ],
)
def test_invalid_selection(run_command, options, message):
    assert message in run_command(f"groups d.csv --column site {options}")


@pytest.mark.parametrize(
    "line",
    [
        "groups d.csv --column {}",
        "groups d.csv --column subject --strata {}",
        "affine d.csv -o out --column {}",
        "classify d.csv --model centroid --column {}",
    ],
)
def test_numeric_column_is_a_factor_only_on_request(run_command, line):
    message = run_command(line.format("depth"))
    assert "column 'depth' of m.csv is numeric" in message
    assert "--categorical" in message
    assert run_command(line.format("depth --categorical"))["objects"] == 12
    assert run_command(line.format("plot"))["objects"] == 12


def test_declared_column_type_takes_precedence(run_command):
    header, *rows = Path("m.csv").read_text().splitlines()
    types = "#q2:types,categorical,categorical,categorical,numeric"
    Path("m.csv").write_text("\n".join([header, types, *rows]))
    assert "column 'plot' of m.csv is numeric" in run_command("groups d.csv --column plot")
    assert run_command("groups d.csv --column plot --categorical")["groups"] == {"1": 6, "2": 6}
    assert len(run_command("groups d.csv --column depth")["groups"]) == 3
