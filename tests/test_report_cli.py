"""The pages and figures that the commands write."""

import shlex
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from gpu_pe.cli.main import main
from tests.spaces import assert_close
from tests.test_report import Page

IDS = [f"s{index}" for index in range(12)]
SITES = ["<north>", "$south$"] * 6
INPUT = "counts.tsv --metric braycurtis --objects-in rows --metadata samples.tsv -o out"


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    counts = pd.DataFrame(random.poisson(20, (15, 5)), [*IDS, "n0", "n1", "n2"], list("vwxyz"))
    counts[:12].to_csv("counts.tsv", sep="\t")
    counts[12:].to_csv("new.tsv", sep="\t")
    columns = {"site": SITES, "pH": random.random(12), "note": ["", "x", "X"] * 4}
    pd.DataFrame(columns, pd.Index(IDS, name="id"))[::-1].to_csv("samples.tsv", sep="\t")

    def run(command, status=0):
        monkeypatch.setattr(sys, "argv", ["gpu-pe", *shlex.split(command)])
        assert main(sys.argv[1:]) == status

    return run


def read_page(directory="out"):
    return Page(Path(directory, "report.html").read_text("utf-8"))


def read_svg_texts(path):
    return {text.text for text in ElementTree.parse(path).iterfind(".//{*}text")}


def test_embed_states_the_method_and_offers_every_column(run_command, capsys):
    run_command(command := f"embed {INPUT} --rarefy 50 --relative-abundance --seed 3")
    page = read_page()
    assert not capsys.readouterr().err
    assert [column["name"] for column in page.data["columns"]] == ["site", "pH", "note"]
    assert page.get_labels("site") == SITES
    assert "Input|counts.tsv\nMetric|braycurtis" in page.text
    assert "Transform|rarefaction to 50, then relative abundance\nSeed|3" in page.text
    assert f"Command|gpu-pe {command}" in page.text


def test_embed_writes_figures(run_command):
    flags = "--color site --shape note --ellipses --hulls --arrows pH --feature-arrows 5 --axes 1,3"
    run_command(f"embed {INPUT} --figure svg {flags}")
    texts = read_svg_texts("out/ordination.svg")
    assert {*SITES, "note", "pH", *"vwxyz"} <= texts
    assert any(text.startswith("Axis 3") for text in texts)
    assert "Eigenvalue" in read_svg_texts("out/spectrum.svg")


def test_groups_has_tables_and_box_plots(run_command):
    run_command(f"groups {INPUT} --column site --report --figure pdf")
    page = read_page()
    for test in pd.read_csv("out/tests.tsv", sep="\t").itertuples():
        assert (
            f"site|1|{test.ss_between:.4g}|{test.r_squared:.4g}|{test.statistic:.4g}" in page.text
        )
    assert page.get_labels() == SITES
    assert {*SITES, "Distance to the group's centroid"} <= set(page.figures[1])
    for name in "ordination", "spectrum", "dispersion":
        assert Path(f"out/{name}.pdf").read_bytes().startswith(b"%PDF")


def test_a_colour_does_not_change_which_objects_are_tested(run_command):
    run_command(f"groups {INPUT} --column site --drop-missing --color note --report")
    assert read_page().get_labels() == ["", "x", "X"] * 4


@pytest.mark.parametrize("command", ["groups", "dbrda"])
def test_a_formula_has_its_terms(run_command, command):
    run_command(f"{command} {INPUT} --formula 'pH + site' --report --figure svg")
    page = read_page()
    for term in pd.read_csv("out/terms.tsv", sep="\t")[:2].itertuples():
        assert f"{term.term}|1|{term.sum_of_squares:.4g}|" in page.text
    assert page.get_labels() == SITES
    assert len(page.data["arrows"]) == (2 if command == "dbrda" else 0)
    assert ("pH" in read_svg_texts("out/ordination.svg")) == (command == "dbrda")


def test_project_draws_new_objects_over_the_reference(run_command):
    run_command(f"embed {INPUT}")
    Path("sites.csv").write_text("id,site\nn1,east\ns2,west\n")
    flags = "--objects-in rows --metadata sites.csv --report --figure svg"
    run_command(f"project out new.tsv -o new {flags}")
    page = read_page("new")
    tables = [
        pd.read_csv(f"{name}/coordinates.tsv", sep="\t", index_col=0) for name in ("out", "new")
    ]
    assert_close(page.get_coordinates(), pd.concat(tables).to_numpy(), 1e-6)
    labels = dict(zip(page.data["ids"], page.get_labels(), strict=True))
    assert {key: label for key, label in labels.items() if label} == {"s2": "west", "n1": "east"}
    assert "New objects" in read_svg_texts("new/ordination.svg")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"embed {INPUT} --hulls", "--hulls needs --figure"),
        (f"embed {INPUT} --figure svg --color pH --hulls", "need a column of groups"),
        (f"embed {INPUT} --figure svg --arrows site", "column 'site' has '<north>'"),
        (f"embed {INPUT} --figure svg --shape size", "no column 'size'"),
        (f"embed {INPUT} --figure svg --axes 1,11", "--axes has axis 11"),
        (f"groups {INPUT} --column site --color pH", "--color needs --report"),
        (f"groups {INPUT.removesuffix(' -o out')} --report", "give -o DIR"),
    ],
)
def test_bad_options_are_rejected(run_command, capsys, command, message):
    run_command(command, status=1)
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
