import base64
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from gpu_pe import DistanceMatrix, InputError, embed, fit_dbrda, permanova, permdisp
from gpu_pe.cli.main import main
from gpu_pe.report import explorer
from gpu_pe.report.page import render_report
from tests.spaces import LINE, STAR, assert_close, make_cityblock, make_points

IDS = "<i>a</i>", "$b$", "海 & c", "001"
MATRIX = [[0, 1, 3, 2], [1, 0, 1, 2], [3, 1, 0, 2], [2, 2, 2, 0]]


class Page(HTMLParser):
    """The tags, the visible text, the text in each figure, and the plot's data."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.figures, self._script_id = [], "", [], None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self._script_id = dict(attributes).get("id", "") if tag == "script" else None
        if source := dict(attributes).get("src"):
            kind, _, content = source.partition(",")
            assert kind == "data:image/svg+xml;base64"
            svg = ElementTree.fromstring(base64.b64decode(content))
            self.figures.append([text.text for text in svg.iterfind(".//{*}text")])

    def handle_endtag(self, tag):
        self._script_id = None
        self.text += "|" * (tag in ("td", "th", "dt"))

    def handle_data(self, data):
        if self._script_id is None:
            self.text += data
        elif self._script_id == "data":
            self.data = json.loads(data)
            labels = [label for column in self.data["columns"] for label in column["levels"]]
            self.figures.insert(0, self.data["ids"] + labels)

    def get_labels(self, name=None):
        """Each plotted object's cell in a column, by default the one that colours the points."""
        name = name or self.data["colorName"]
        (column,) = (column for column in self.data["columns"] if column["name"] == name)
        return [column["levels"][code] for code in column["codes"]]

    def get_coordinates(self):
        axes = [np.frombuffer(base64.b64decode(a["values"]), "<f4") for a in self.data["axes"]]
        return np.array(axes, float).T * self.data["scale"]


@pytest.fixture
def run_embed(tmp_path):
    """Runs embed on a small matrix, with these lines as the metadata."""

    def run(*flags, metadata=None):
        rows = [["", *IDS], *([name, *row] for name, row in zip(IDS, MATRIX, strict=True))]
        file, table = tmp_path / "a<b>.tsv", tmp_path / "labels.tsv"
        file.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows), "utf-8")
        if metadata:
            table.write_text("\n".join(metadata), "utf-8")
            flags = *flags, "--metadata", str(table)
        return main(["embed", str(file), "-o", str(tmp_path / "out"), *flags])

    return run


def test_the_report_is_self_contained_and_escapes_text(run_embed, tmp_path):
    labels = "<script>x</script>", "$1 to $2", "_low", "a\x01b"
    lines = [f"{name}\t1\t{label}" for name, label in zip(IDS, labels, strict=True)]
    assert run_embed("--report", "--color", "<site>", metadata=["id\tn\t<site>", *lines[::-1]]) == 0
    page = Page((tmp_path / "out" / "report.html").read_text("utf-8"))
    assert not set(page.tags) & {"link", "a", "b", "i"}
    assert page.tags.count("script") == 3
    assert "a<b>.tsv" in page.text
    assert "'<i>a</i>' to '海 & c' is 3, but the path through '$b$'" in page.text
    assert len(page.figures) == 4
    assert (page.data["ids"], page.data["colorName"]) == (list(IDS), "<site>")
    assert page.get_labels() == list(labels)
    assert any(axis["isNegative"] for axis in page.data["axes"])


def test_no_report_is_written_by_default(run_embed, tmp_path):
    assert run_embed() == 0
    assert not (tmp_path / "out" / "report.html").exists()


@pytest.mark.parametrize(
    ("flags", "metadata", "message"),
    [
        (["--color", "site"], None, "--metadata FILE"),
        ([], ["id\tsite\tday", "001\tx\t1"], "3 of 4 IDs are missing"),
        (["--color", "size"], ["id\tsite", *(f"{name}\tx" for name in IDS)], "no column 'size'"),
        (["--color", "site"], ["id\tsite", "001\tx"], "3 of 4 IDs are missing"),
    ],
)
def test_bad_metadata_is_rejected_before_any_output(
    run_embed, tmp_path, capsys, flags, metadata, message
):
    assert run_embed("--report", *flags, metadata=metadata) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_metadata_is_never_joined_by_position(tmp_path, capsys):
    np.save(tmp_path / "d.npy", LINE)
    (tmp_path / "m.csv").write_text("id,site\n1,x\n2,y\n3,x\n")
    flags = ["-o", str(tmp_path / "out"), "--metadata", str(tmp_path / "m.csv")]
    assert main(["embed", str(tmp_path / "d.npy"), *flags]) == 1
    assert "has no IDs" in capsys.readouterr().err


def test_a_correction_is_stated_and_the_input_distances_are_diagnosed(backend):
    e = embed(STAR, correction="lingoes", backend=backend)
    text = Page(render_report(e, STAR, backend=backend)).text
    assert "Lingoes correction was applied, with the constant 0.25" in text
    assert "before the correction" in text
    assert "2 positive, 1 negative, 1 zero" in text


@pytest.mark.cuda
def test_an_embedding_on_the_device():
    import cupy

    d = cupy.asarray(make_cityblock(12))
    assert "12 objects on 3 axes" in render_report(embed(d, 3), d, color=cupy.arange(12))


def test_with_landmarks_only_a_sample_is_read():
    x = make_points(30_000)
    e = embed(x, 3, metric="cityblock", landmarks=8)
    html = render_report(e, x, metric="cityblock")
    assert "A random sample of 489 of the 30,000 objects" in html
    assert "8 landmarks" in html
    assert len(html) < 7e6


def test_a_memory_budget_shrinks_the_sample():
    d = make_cityblock(700)
    assert "sample of 350 of the 700" in render_report(embed(d, 2), d, memory="16MB")


def test_coincident_objects_produce_a_report():
    d = np.zeros((3, 3))
    assert "3 objects on 0 axes" in Page(render_report(embed(d), d)).text


def test_other_distances_are_rejected():
    with pytest.raises(InputError, match="those that were embedded"):
        render_report(embed(STAR), LINE)


@pytest.mark.parametrize("unit", [1, 1e-60, 1e60])
def test_coordinates_and_metadata_are_joined_by_id_in_any_unit(unit):
    e = embed(DistanceMatrix(np.array(MATRIX) * unit, IDS))
    page = Page(render_report(e, metadata=pd.DataFrame({"day": [4, 3, 2, 1]}, IDS[::-1])))
    assert_close(page.get_coordinates() / unit, e.coordinates / unit, 1e-6)
    assert page.get_labels("day") == ["1", "2", "3", "4"]


def test_the_method_is_stated():
    e = embed(make_points(9, 6), metric="dtw", metric_params={"window": 2})
    text = Page(render_report(e, seed=7, method={"Input": "<walk>.tsv"})).text
    for entry in "Input|<walk>.tsv", "Metric|dtw", "window = 2", "Seed|7", "Version|gpu-pe 0.":
        assert entry in text


def test_too_many_objects_are_sampled_with_their_own_labels(monkeypatch):
    monkeypatch.setattr(explorer, "MAX_POINTS", 20)
    x = make_points(90)
    e = embed(x[:50], 2, metric="euclidean")
    projected, labels = e.project(x[50:]), {"row": np.arange(50)}
    page = Page(render_report(e, metadata=labels, projected=projected))
    assert "a random sample of 20 of the 90 objects" in page.text
    rows = np.array(page.data["ids"], int)
    expected = np.r_[e.coordinates[rows[:10]], projected.coordinates[rows[10:]]]
    assert_close(page.get_coordinates(), expected, 1e-6)
    assert page.get_labels("row") == [*map(str, rows[:10]), *[""] * 10]


def test_tables_hold_the_tests_results():
    x, groups = np.array([-1, 0, 1, 7, 10, 13]), ["<a>"] * 3 + ["$b$"] * 3
    d = abs(x[:, None] - x)
    tests = permanova(d, groups, pairwise=True), permdisp(d, groups)
    page = Page(render_report(embed(d), tests=tests, groups=groups))
    assert f"Groups|1|150|0.8824|30|{tests[0].p_value:g}|" in page.text
    assert "Residual|4|20|0.1176|||" in page.text
    assert "$b$ and <a>|6|0.8824|30|" in page.text
    assert "<a>|3|0.6667|" in page.text
    assert {"<a>", "$b$"} <= set(page.figures[1])
    assert page.get_labels() == groups

    page = Page(render_report(fit_dbrda(d, "site", {"site": groups})))
    assert "site|1|150|0.8824|30|" in page.text
    assert "Unconstrained|4|20|0.1176|" in page.text
    assert page.data["axes"][0]["label"] == "dbRDA1 (88.2% of the total inertia)"
    assert page.data["axes"][1]["label"] == "MDS1 (11.8% of the total inertia)"
