"""gpu-pe groups with a formula, subjects or medians; gpu-pe dbrda; gpu-pe mantel."""

import numpy as np
import pandas as pd
import pytest

from gpu_pe.analysis.dbrda import fit_dbrda
from gpu_pe.analysis.mantel import run_mantel_test
from gpu_pe.analysis.permanova import permanova
from gpu_pe.analysis.permdisp import permdisp
from gpu_pe.cli.main import main
from tests.spaces import assert_close
from tests.test_designs import make_study
from tests.test_groups_cli import read_output, run_command  # noqa: F401
from tests.test_mantel import make_matrices

IDS = [f"s{index}" for index in range(23)]
DISTANCES, OTHER, CONTROL = make_matrices()
FRAME = make_study(23)[1].assign(subject=np.arange(23) // 2, dose=np.arange(23) // 2 % 3)
FRAME = FRAME.rename(columns={"a": "body-site"})
GROUPS = "groups d.tsv --metadata map.tsv -o out"


def write_metadata(frame):
    frame.set_axis(IDS).rename_axis("id")[::-1].to_csv("map.tsv", sep="\t")


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(DISTANCES, IDS, IDS).to_csv("d.tsv", sep="\t")
    for name, matrix in ("other", OTHER), ("control", CONTROL):
        pd.DataFrame(matrix, IDS, IDS).iloc[::-1, ::-1].to_csv(f"{name}.csv")
    write_metadata(FRAME)


@pytest.fixture
def run(request):
    return request.getfixturevalue("run_command")


def test_formula_matches_the_function(run, backend):
    formula = "x+body-site+C(dose)"
    summary = run(f"{GROUPS} --formula {formula} --by margin --strata b --backend {backend}")
    expected = permanova(DISTANCES, formula=formula, data=FRAME, by="margin", strata="b")
    pd.testing.assert_frame_equal(read_output("terms"), expected.table)
    assert [row["degrees_of_freedom"] for row in summary["terms"]] == [1, 2, 2, 17, 22]
    assert summary["model"]["p_value"] == expected.p_value
    assert (summary["permutation_scheme"], summary["covariates"]) == ("within strata", ["x"])


@pytest.mark.parametrize("options", ["", "--categorical"])
def test_a_numeric_column_is_a_covariate(run, options):
    summary = run(f"{GROUPS} --formula dose {options}")
    assert summary["terms"][0]["degrees_of_freedom"] == (2 if options else 1)


def test_text_that_resembles_numbers(run):
    write_metadata(FRAME.assign(plot=[f"{x}_1" for x in FRAME.dose], reads=["1,200", *range(22)]))
    assert run(f"{GROUPS} --formula plot")["terms"][0]["degrees_of_freedom"] == 2
    assert "is ambiguous, as in '1,200'" in run(f"{GROUPS} --formula reads")


def test_missing_and_mistyped_values(run):
    write_metadata(FRAME.assign(x=["NA", *FRAME.x[1:]], dose=[*FRAME.dose[:-1], "2mg"]))
    assert "column 'x' of map.tsv has no label for 1 of 23" in run(f"{GROUPS} --formula x+b")
    assert "holds numbers, but '2mg' for 's22'" in run(f"{GROUPS} --formula dose")
    summary = run(f"{GROUPS} --formula x+b --drop-missing")
    expected = permanova(DISTANCES[1:, 1:], formula="x+b", data=FRAME[1:].reset_index())
    assert summary["left_out"] == 1
    assert summary["model"]["statistic"] == pytest.approx(expected.statistic)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--formula I(open('marker','w'))", "no known column or operator"),
        ("--formula x --column b", "--column cannot be combined with --formula"),
        ("--formula x --pairwise", "--pairwise cannot be combined"),
        ("--column b --by margin", "give --formula too"),
        ("--column b --subjects subject --categorical", "a subject has objects in several groups"),
    ],
)
def test_bad_options(run, tmp_path, options, message):
    assert message in run(f"{GROUPS} {options}")
    assert not (tmp_path / "marker").exists()


def test_subjects_and_medians(run):
    summary = run(f"{GROUPS} --column dose --subjects subject --categorical")
    expected = permanova(DISTANCES, FRAME.dose, subjects=FRAME.subject)
    assert summary["permutation_scheme"] == "whole subjects"
    assert (summary["permanova"]["p_value"], "permdisp" in summary) == (expected.p_value, False)
    summary = run(f"{GROUPS} --column b --center median --permutations 19")
    expected = permdisp(DISTANCES, FRAME.b, 19, center="median")
    assert read_output("tests").ss_within["permdisp"] == pytest.approx(expected.within)
    assert (summary["permdisp"]["p_value"], summary["center"]) == (expected.p_value, "median")


def test_text_summaries(capsys):
    write_metadata(FRAME.assign(g=["single", *"ab" * 11]))
    dispersions = permdisp(DISTANCES, ["single", *"ab" * 11], 0).dispersions
    for options in "--column g --pairwise", "--formula x", "--formula b+x --strata b":
        assert main([*GROUPS.split()[:-2], *options.split()]) == 0
    text = capsys.readouterr().out
    assert f"most dispersed first: {'ab'[np.argmax(dispersions)]} {max(dispersions):.5g}," in text
    assert "PERMDISP's p leaves out: 'single'" in text
    assert text.count("no p: it needs two groups of two or more") == 2
    assert text.count("Permutations: 999, free.") == 2
    assert "Numeric covariates: x." in text
    assert "Constant within each stratum, so without a p: b." in text


def test_dbrda_matches_the_function(run):
    command = "dbrda d.tsv --metadata map.tsv --formula body-site --condition x"
    summary, expected = run(f"{command} -o out"), fit_dbrda(DISTANCES, "body-site", FRAME, "x")
    assert_close(summary["eigenvalues"], expected.eigenvalues, 1e-12)
    assert list(read_output("coordinates").index) == IDS
    coordinates = read_output("coordinates")
    assert list(coordinates) == ["dbRDA1", "dbRDA2", "MDS1", "MDS2"]
    scores = np.hstack([expected.coordinates, expected.unconstrained_coordinates])
    assert_close(coordinates.to_numpy(), scores, 1e-12)
    for name in "fitted_coordinates", "biplot", "inertia":
        assert_close(read_output(name).to_numpy(), np.asarray(getattr(expected, name)), 1e-12)
    pd.testing.assert_frame_equal(read_output("terms"), expected.table)
    assert "eigenvalues" not in run(f"{command} --dry-run")


def test_mantel_matches_the_function(run):
    options = "--control control.csv --method spearman --metadata map.tsv --strata dose -o out"
    summary = run(f"mantel d.tsv other.csv {options}")
    expected = run_mantel_test(DISTANCES, OTHER, "spearman", CONTROL, strata=FRAME.dose)
    assert summary["statistic"] == pytest.approx(expected.statistic)
    assert summary["p_value"] == read_output("mantel").p_value.item() == expected.p_value
    assert run("mantel d.tsv other.csv --permutations 0")["p_value"] is None
    summary = run("mantel d.tsv other.csv --metadata map.tsv --where dose=1")
    rows = np.ix_(FRAME.dose == 1, FRAME.dose == 1)
    assert summary["p_value"] == run_mantel_test(DISTANCES[rows], OTHER[rows]).p_value


def test_mantel_applies_text_options_to_every_file(run):
    expected = pytest.approx(run_mantel_test(DISTANCES, OTHER, control=CONTROL).statistic)
    for name, values in {"x": DISTANCES, "y": OTHER}.items():
        pd.DataFrame(values, IDS, IDS).to_csv(f"{name}.txt", sep="|", decimal=",")
    command = "mantel x.txt y.txt --delimiter | --control control.csv"
    assert "--NAME as --control-NAME" in run(command)
    assert run(f"{command} --control-delimiter comma")["statistic"] == expected


def test_mantel_applies_matrix_options_to_one_file(run):
    expected = pytest.approx(run_mantel_test(DISTANCES, OTHER).statistic)
    pd.DataFrame(100 - OTHER, IDS, IDS).to_csv("identities.csv")
    pd.DataFrame(OTHER**2, IDS, IDS).to_csv("squares.csv")
    assert run("mantel identities.csv d.tsv --percent-identity")["statistic"] == expected
    assert run("mantel d.tsv identities.csv --other-percent-identity")["statistic"] == expected
    assert run("mantel d.tsv squares.csv --other-squared")["statistic"] == expected
    assert "needs --control FILE" in run("mantel d.tsv d.tsv --control-squared")
    assert "--no-other-squared" in run("mantel squares.csv d.tsv --squared")
    assert run("mantel squares.csv d.tsv --squared --no-other-squared")["statistic"] == expected


def test_mantel_names_the_invalid_file(run):
    pd.DataFrame(100 - OTHER, IDS, IDS).to_csv("identities.csv")
    message = run("mantel d.tsv other.csv --control identities.csv")
    assert "identities.csv has 100 on its diagonal" in message
    assert "--NAME as --control-NAME" in message
    pd.DataFrame(50 - OTHER, IDS, IDS).to_csv("kernel.csv")
    message = run("mantel d.tsv kernel.csv")
    assert "kernel.csv: this looks like a matrix of similarities" in message
    assert "--NAME as --other-NAME" in message
    with pytest.raises(ValueError, match=r"^y: this looks like"):
        run_mantel_test(DISTANCES, 100 - OTHER)
