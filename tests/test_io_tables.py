"""Tables of labels and of numbers, read and written."""

import csv
import io
import subprocess
import sys
from argparse import ArgumentParser

import numpy as np
import pandas as pd
import pytest

from gpu_pe.cli.options import add_metadata_options, add_number_options
from gpu_pe.cli.reading import read_matrix, read_metadata, read_numeric
from gpu_pe.errors import InputError
from gpu_pe.io import text as text_io
from gpu_pe.io import writers
from gpu_pe.io.distances import read_distances
from gpu_pe.io.numbers import read_numbers
from gpu_pe.io.tables import read_table
from gpu_pe.io.writers import write_matrix, write_table

LABELS = "id,site,depth\n001,Åre,1.5\nNA,Oslo,2\n1e5,Åre,3\n"
SPECIAL_IDS = (
    *("001", "1e5", "1.10", "1.1", "NA", "Åre", "a\tb", 'say "hi"', "two\nlines", "a,b;c", " pad "),
    *("=1+1", "+cmd", "-2+3", "@x", "\t=1", "'=1+1", "'t Zand", "-1", "#7", "# note", "sep=,"),
)


@pytest.fixture(params=["one block", "many blocks"])
def save_file(request, tmp_path, monkeypatch):
    """Saves text or bytes, and returns the path."""
    if request.param == "many blocks":
        monkeypatch.setattr(text_io, "BLOCK_BYTES", 1)

    def save_content(content):
        path = tmp_path / "table"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save_content


@pytest.mark.parametrize(
    "content",
    [
        LABELS,
        LABELS.encode("utf-8-sig"),
        LABELS.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        LABELS.replace(",", ";").replace(".", ","),
        LABELS.replace(",", "  "),
        LABELS.replace(",", " , "),
        LABELS.replace("\n", ",\n,,,\n"),
        LABELS.replace("id,", ","),
        LABELS.replace("id,", ""),
        LABELS.replace("id,", "Plot,").replace("site", "SITE "),
        LABELS.replace("Åre", "A\u030are", 1),
        LABELS.replace("1.5", '"deep,\nvery"'),
        "Field notes,,\n\n" + LABELS,
        "# Exported 2021\n# By: a, b, c\n" + LABELS + "# the end\n",
        ",Where,\n" + LABELS,
        "site,id\nÅre,001\nOslo,NA\nÅre,1e5\n",
        '"","id","site"\n"1","001","Åre"\n"2","NA","Oslo"\n"3","1e5","Åre"\n',
        '"site"\n"001" "Åre"\n"NA" "Oslo"\n"1e5" "Åre"\n',
        "#SampleID\tsite\n#q2:types\tcategorical\n#old\tBergen\n001\tÅre\nNA\tOslo\n1e5\tÅre\n",
        "id\tsite\tlineage\n001\tÅre\tk;p,c\nNA\tOslo\tk;p,o\n1e5\tÅre\n",
    ],
)
def test_label_file_variants(save_file, content):
    table = read_table(save_file(content))
    assert table.ids == ("001", "NA", "1e5")
    assert table.column("site", ["NA", "1e5", "001"]) == ["Oslo", "Åre", "Åre"]


def test_labels_in_a_workbook(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [["Plots"], ["id", "year"], [1, 2008], ["002", 2009.5]]:
        book.active.append(row)
    book.save(tmp_path / "labels.xlsx")
    assert read_table(tmp_path / "labels.xlsx").column("year", ["002", "1"]) == ["2009.5", "2008"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("id,site\n", "no rows below the header"),
        ("a\nb\nc\n", "no header"),
        (LABELS + "NA,Bergen,4\n", "line 5: the ID 'NA' is repeated; .* line 3.*--id-column"),
        (LABELS + ",Bergen,4\n", "line 5: the ID is empty"),
        (LABELS + "x,Bergen, Norway,4\n", "line 5: 4 cells under a header of 3"),
        (LABELS.encode("cp1252"), "line 2: .*--metadata-encoding"),
        (LABELS.replace("site", "town"), "no column 'site'; it has 'town', 'depth'"),
        (LABELS.replace("depth", "site"), "2 columns named 'site'"),
        (LABELS.replace("001", "1"), "1 of 2 IDs is missing from .*'001'; it has '1'"),
    ],
)
def test_invalid_labels_are_rejected(save_file, content, message):
    with pytest.raises(InputError, match=message):
        read_table(save_file(content)).column("site", ["001", "NA"])


def test_labels_differing_in_case_warn(save_file):
    with pytest.warns(UserWarning, match="'Åre' and 'åre'"):
        cells = read_table(save_file(LABELS + "x,åre,4\n")).column("site")
    assert cells == ["Åre", "Oslo", "Åre", "åre"]


@pytest.mark.parametrize(
    ("matrix", "labels", "column", "group_count"),
    [
        ("dune_bray_mothur.lt.dist", "dune_env.csv", "Management", 4),
        ("varespec_bray.txt", "varespec_groups.tsv", "grazing", 2),
        ("moving_pictures.lsmat.tsv", "moving_pictures_metadata.tsv", "BodySite", 4),
        ("hapmap_triangle.mdist", "hapmap_populations.tsv", "population", 2),
    ],
)
def test_real_labels(data, matrix, labels, column, group_count):
    ids, path = read_distances(data / "matrices" / matrix).ids, data / "labels" / labels
    frame = pd.read_csv(path, sep="," if path.suffix == ".csv" else "\t", dtype=str)
    result = read_table(path).column(column, ids)
    assert result == frame.set_index(frame.columns[0])[column][list(ids)].tolist()
    assert len(set(result)) == group_count


@pytest.mark.parametrize(
    ("content", "rows", "columns"),
    [
        (",a,b,c\nx,1,0,0.5\ny,2,3,4\n", "xy", "abc"),
        ("A title\nPlot;a;b;c\nx;1;0;0,5\ny;2;3;4\n", "xy", "abc"),
        ("a b c\n7 1 0 0.5\n8 2 3 4\n", "78", "abc"),
        ("id,4,5,6\n7,1,0,0.5\n8,2,3,4\n", "78", "456"),
        ("# From a biom file\n#OTU ID\t4\t5\t6\nx\t1\t0\t0.5\ny\t2\t3\t4\n", "xy", "456"),
        ("a,b,c,id\n1,0,0.5,x\n2,3,4,y\n", "xy", "abc"),
        ('id,a,b,c\n\'=,1,0,0.5\n\n"y",2,3,4\n', "=y", "abc"),
        ("id, a, b, c\n x , 1, 0, 0.5\n,,,\ny, 2, 3, 4,\n", "xy", "abc"),
        ("a,b,c\n1,0,0.5\n2,3,4\n", None, "abc"),
        ("x,1,0,0.5\ny,2,3,4\n", "xy", None),
        ("  1  0  0.5\n  2  3  4\n", None, None),
    ],
)
def test_numbers(save_file, content, rows, columns):
    table = read_numbers(save_file(content))
    assert (table.rows, table.columns) == (rows and tuple(rows), columns and tuple(columns))
    assert table.values.tolist() == [[1, 0, 0.5], [2, 3, 4]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,a,b\nx,NA,NA\ny,1,2\n", "line 2, column 2: 'NA'"),
        ("id,a\nx,oops\ny,1\n", "line 2, column 2: 'oops'"),
        ("id,a\nx,\ny,1\nz,2\n", "line 2, column 2"),
        ("id,a,b\nx,,1\ny,1,2\n", "line 2, column 2: the cell is empty"),
        ("id,a,b\nx,1,2\ny,1\nz,1,2\n", "line 3, column 3: the row has 1"),
        ("x,oops,bad\ny,1,2\nz,3,4\nx,5,6\ny,7,8\n", "the ID 'y' is repeated"),
        ("id,a,b,c,d\nx,1,2\ny,1,2\n", "line 1: the header has 5 cells"),
        ("Plot,a\n17,1\n4,2\n9,3\n", "'Plot' could hold values.*--has-ids"),
        ("0,1,2,3\n0.5,1,2,3.5\n", "first row could be values.*--has-ids"),
    ],
)
def test_invalid_numbers_are_rejected(save_file, content, message):
    with pytest.raises(InputError, match=message):
        read_numbers(save_file(content))


@pytest.fixture(params=[200_000, 7])
def _set_write_batch_size(request, monkeypatch):
    monkeypatch.setattr(writers, "_BATCH_CELLS", request.param)


@pytest.mark.usefixtures("_set_write_batch_size")
def test_table_round_trip_is_exact(tmp_path, save_file):
    rng, n = np.random.default_rng(0), len(SPECIAL_IDS)
    columns = {
        "double": rng.standard_normal(n) * 10.0 ** rng.integers(-300, 300, n),
        "single": rng.standard_normal(n).astype(np.float32),
        "=whole": np.arange(n) - 3,
        "list": list(rng.standard_normal(n).astype(np.float32)),
    }
    write_table(path := tmp_path / "t.tsv", {"id": SPECIAL_IDS, **columns})
    table = read_numbers(save_file(path.read_bytes()))
    assert (table.rows, table.columns) == (SPECIAL_IDS, tuple(columns))
    np.testing.assert_array_equal(table.values.T, np.array(list(columns.values()), float))
    assert read_table(path).ids == SPECIAL_IDS
    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file, delimiter="\t")
    texts = header + [row[0] for row in rows]
    assert [text for text in texts if text.lstrip()[0] in "=+-@"] == ["-1"]
    assert texts[5:16] == list(SPECIAL_IDS[:11])


@pytest.mark.usefixtures("_set_write_batch_size")
def test_matrix_round_trip_is_exact(tmp_path):
    values = np.random.default_rng(0).random((len(SPECIAL_IDS),) * 2)
    write_matrix(path := tmp_path / "d.tsv", np.array_split(values, 3), SPECIAL_IDS, SPECIAL_IDS)
    matrix = read_distances(path)
    assert matrix.ids == SPECIAL_IDS
    np.testing.assert_array_equal(matrix.values, values)


@pytest.mark.usefixtures("_set_write_batch_size")
def test_empty_cells_and_tables(tmp_path):
    write_table(path := tmp_path / "t.tsv", {"id": ["a", "b"], "note": [None, "x"]})
    assert path.read_text() == "id\tnote\na\t\nb\tx\n"
    write_table(path, {"id": [], "x": np.empty(0)})
    assert path.read_text() == "id\tx\n"
    with pytest.raises(ValueError, match="differ in length"):
        write_table(path, {"id": ["a"], "x": [1, 2]})


def test_cli_options_apply_to_matrix_and_metadata_separately(save_file):
    add_number_options(parser := ArgumentParser(), matrix=True)
    add_metadata_options(parser)
    flags = "--delimiter | --decimal , --rounding 0.5 --metadata-encoding latin1 --id-column depth"
    args = parser.parse_args(flags.split())
    path = save_file("|a|b\na|0|1,250\nb|1,250|0\n")
    assert (read_matrix(path, args).values[0, 1], read_matrix(path, args).rounding) == (1.25, 0.5)
    assert read_numeric(path, args).values[0, 1] == 1.25
    assert read_metadata(save_file(LABELS.encode("latin1")), args).column("site", ["3"]) == ["Åre"]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(("delimiter", "decimal"), [",.", ",,", ";,", "\t.", "\t,"])
@pytest.mark.parametrize("template", ["{:,.2f}", "{:.6f}", "{:.3e}"])
def test_signed_quoted_and_grouped_numbers(save_file, quoting, delimiter, decimal, template):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((7, 201)) * 10.0 ** rng.integers(-2, 9, (7, 201))
    cells = [list(map(template.format, row)) for row in values]
    separator_table = str.maketrans(".,", ".," if decimal == "." else ",.")
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows(
        [f"r{index}", *(c.translate(separator_table) for c in row)]
        for index, row in enumerate(cells)
    )
    result = read_numbers(save_file(text.getvalue()))
    assert result.values.tolist() == [[float(c.replace(",", "")) for c in row] for row in cells]


def test_writing_a_large_table_does_not_import_pandas(tmp_path):
    script = (
        "import sys, numpy as np; from gpu_pe.io.writers import write_matrix;"
        "write_matrix(sys.argv[1], [np.eye(500)], *[list(map(str, range(500)))] * 2);"
        "assert 'pyarrow' in sys.modules and 'pandas' not in sys.modules"
    )
    subprocess.check_call([sys.executable, "-c", script, tmp_path / "d.tsv"])
    np.testing.assert_array_equal(pd.read_table(tmp_path / "d.tsv", index_col=0), np.eye(500))


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("note", ["a b\nc d\ne f\ng", 'a ""b\nc" d\ne\nf\n'])
def test_continued_cells_do_not_determine_the_delimiter(save_file, delimiter, note):
    rows = [["id", "notes"], *([f"s{i}", f"{i} {note}"] for i in range(15))]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    table = read_table(save_file(text.getvalue()))
    assert list(map(list, zip(table.ids, *table.cells, strict=True))) == rows[1:]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_every_block_ends_inside_a_quoted_cell(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text_io, "BLOCK_BYTES", 5000)
    note = "\n".join("abcdefghijklmnopqrstuvwxyz")
    content = "id,notes\n" + "".join(f's{i},"{note}"\n' for i in range(2000))
    (path := tmp_path / "notes.csv").write_text(content, encoding)
    assert read_table(path).cells == [[note] * 2000]
    path.write_text(content + 'x,"y\n' + "z,z\n" * 5000, encoding)
    with pytest.raises(InputError, match="line 52002: a quotation mark opens a cell"):
        read_table(path)


def test_a_header_spans_more_lines_than_the_sample(save_file):
    ids, values = [f"site\n{i}a" for i in range(60)], 1.5 - 1.5 * np.eye(60)
    matrix = read_distances(save_file(pd.DataFrame(values, ids, ids).to_csv()))
    assert matrix.ids == tuple(ids)
    np.testing.assert_array_equal(matrix.values, values)
