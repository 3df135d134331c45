"""Each example runs on its own data, and on a user's files."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        variables = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        plt.close("all")
        return capsys.readouterr().out, variables

    return run_script


def test_ordination(run_example):
    text, variables = run_example("ordination")
    assert re.search(r"[1-9]\d* negative.*\nPERMANOVA: .* p = 0.001\nPERMDISP", text)
    assert Path("ordination.png").stat().st_size
    ids = [f"site{i}" for i in range(45)]
    pd.DataFrame(variables["sites"], ids).add_prefix("species").to_csv("counts.csv")
    pd.DataFrame({"plot": 1, "habitat": variables["groups"]}, ids)[::-1].to_csv("sites.csv")
    assert run_example("ordination", "counts.csv", "sites.csv", "habitat")[0] == text
    pd.DataFrame(variables["distances"], ids, ids).to_csv("bray.csv")
    assert run_example("ordination", "bray.csv", "sites.csv", "habitat", "--distances")[0] == text
    for arguments in ["bray.csv", "sites.csv", "habitat"], ["counts.csv"]:
        with pytest.raises(SystemExit, match="2"):
            run_example("ordination", *arguments)


def test_time_series(run_example):
    text, variables = run_example("time_series")
    assert int(re.search(r"KreinSVC +(\d+) of 30", text)[1]) >= 27
    codes = np.array([2, 3, 1] * 40)  # in the order of the classes' names
    np.savetxt("Own_TRAIN.txt", np.c_[codes, variables["series"]])
    assert run_example("time_series", "Own_TRAIN.txt")[0] == text
    assert "1-NN            120 of 120" in run_example("time_series", *["Own_TRAIN.txt"] * 2)[0]


def test_protein_families(run_example):
    text, variables = run_example("protein_families")
    assert re.search(r"\[15, 15, 15, 15\]\n.*: 1.00\n.*: 100.0%", text)
    assert Path("proteins.png").stat().st_size
    Path("own.fasta").write_text(
        "".join(f">p{i}\n{p}\n" for i, p in enumerate(variables["proteins"]))
    )
    pd.Series(variables["families"], [f"p{i}" for i in range(60)], name="family").to_csv(
        "families.csv"
    )
    assert run_example("protein_families", "own.fasta", "families.csv")[0] == text
    assert text.startswith(run_example("protein_families", "own.fasta")[0])
