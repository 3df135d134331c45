import json

import numpy as np
import pandas as pd
import pytest

from gpu_pe.cli.main import main
from gpu_pe.geometry.batch import embed_batch
from tests.test_embed_batch import BENT, LINE, minkowski


@pytest.fixture
def make_arguments(tmp_path):
    """Saves a stack, and returns the arguments that embed it."""

    def save_stack(stack, *options):
        np.save(tmp_path / "stack.npy", stack)
        return ["embed", str(tmp_path / "stack.npy"), "-o", str(tmp_path / "out"), *options]

    return save_stack


def read_output(tmp_path, name, **options):
    path = tmp_path / "out" / f"{name}.tsv"
    return pd.read_csv(path, sep="\t", **options)


def test_tables_and_summary(make_arguments, tmp_path, capsys, backend):
    assert main(make_arguments([LINE, BENT], "-k", "all", "--json", "--backend", backend)) == 0
    assert json.loads(capsys.readouterr().out) == {
        "matrices": 2,
        "objects": 3,
        "axes": 2,
        "not_euclidean": 1,
        "with_negative_axis": 1,
        "backend": backend,
        "files": ["coordinates.tsv", "eigenvalues.tsv", "signatures.tsv"],
    }
    points, values = read_output(tmp_path, "coordinates"), read_output(tmp_path, "eigenvalues")
    assert list(points) == ["id", "matrix", "axis1", "axis2"]
    assert (points.id.tolist(), points.matrix.tolist()) == ([0, 1, 2] * 2, [0, 0, 0, 1, 1, 1])
    np.testing.assert_allclose(points.axis1, [-4 / 3, -1 / 3, 5 / 3, 1.5, 0, -1.5], atol=1e-12)
    assert (values.matrix.tolist(), values.axis.tolist()) == ([0, 0, 1, 1], ["axis1", "axis2"] * 2)
    np.testing.assert_allclose(values.eigenvalue, [14 / 3, 0, 9 / 2, -5 / 6])
    assert read_output(tmp_path, "signatures").values[:, :4].tolist() == [
        [0, 1, 0, 2],
        [1, 1, 1, 1],
    ]


def test_options_apply_and_numbers_read_back_exactly(make_arguments, tmp_path):
    stack = minkowski(7, 9, p=np.inf).astype(np.float32) ** 2
    assert main(make_arguments(stack, "-k", "5", "--squared", "--select", "positive")) == 0
    expected = embed_batch(stack, 5, squared=True, select="positive").coordinates
    written = np.loadtxt(tmp_path / "out" / "coordinates.tsv", skiprows=1)
    np.testing.assert_array_equal(written[:, 2:], expected.reshape(-1, 5))


def test_ids_are_written_unchanged(make_arguments, tmp_path):
    stack, ids = np.array([LINE, BENT]), ("001", "1e5", "1.10")
    (tmp_path / "ids.txt").write_text("\n".join(ids))
    assert main(make_arguments(stack, "--ids", str(tmp_path / "ids.txt"))) == 0
    assert read_output(tmp_path, "coordinates", dtype=str).id.tolist() == [*ids, *ids]


def test_matrices_with_no_axes(make_arguments, tmp_path):
    assert main(make_arguments(np.zeros((2, 3, 3)), "-k", "all")) == 0
    assert read_output(tmp_path, "coordinates").shape == (6, 2)
    assert read_output(tmp_path, "eigenvalues").empty


@pytest.mark.parametrize(
    ("stack", "message"),
    [([LINE, np.triu(LINE)], "matrix 1: distances must be symmetric"), (np.ones((0, 3, 3)), "no ")],
)
def test_an_invalid_stack_writes_nothing(make_arguments, tmp_path, capsys, stack, message):
    assert main(make_arguments(stack)) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("option", ["--center=0", "--correction=clip", "--report", "--dry-run"])
def test_options_for_one_matrix_are_rejected(make_arguments, tmp_path, capsys, option):
    assert main(make_arguments([LINE, BENT], option)) == 1
    assert f"{option.partition('=')[0]} is for a single matrix" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
