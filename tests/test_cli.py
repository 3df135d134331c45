"""``embed``, ``project`` and ``info``, and what every command shares."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import gpu_pe
from gpu_pe.cli.main import COMMANDS, main
from tests.spaces import STAR, assert_close, make_cityblock, make_points
from tests.test_report import Page

IDS = ["001", "1e5", "1.10", "Åre"]


def read_table(path):
    return pd.read_csv(path, sep="\t", dtype=str).set_index("id").map(float)


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Runs a command line in a directory that holds star.csv."""
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(STAR, IDS, IDS).to_csv("star.csv")

    def run_line(line, status=0):
        assert main(line.split()) == status
        output = capsys.readouterr()
        return output.err if status else output.out + output.err

    return run_line


def test_embed_prints_the_eurodist_eigenvalues(run_command, data, backend):
    output = run_command(f"embed {data}/matrices/eurodist.csv -k 3 -o out --backend {backend}")
    assert all(value in output for value in ("19,538,377", "11,856,555", "-2,251,844"))
    assert list(read_table("out/coordinates.tsv").index[:2]) == ["Athens", "Barcelona"]


def test_ids_and_numbers_read_back_exactly(run_command):
    summary = json.loads(run_command("embed star.csv -k all -o out --json --ordination"))
    assert summary["eigenvalues"] == pytest.approx([2, 2, -1 / 4])
    coordinates = read_table("out/coordinates.tsv")
    assert (list(coordinates.index), coordinates.columns[2]) == (IDS, "axis3_negative")
    np.testing.assert_array_equal(coordinates, gpu_pe.load("out/model.npz").coordinates)


def test_center_by_index_in_a_npy_file(run_command):
    np.save("d.npy", make_cityblock(300).astype(np.float32))
    run_command("embed d.npy -k 2 --center 7 -o out")
    coordinates = read_table("out/coordinates.tsv")
    assert abs(coordinates.loc["7"]).max() < 1e-5 * abs(coordinates).max().max()


def test_project_matches_columns_by_id(run_command):
    run_command("embed star.csv -o out")
    pd.DataFrame(STAR, ["h", "a", "b", "c"], IDS).iloc[:2, ::-1].to_csv("new.csv")
    run_command("project out/model.npz new.csv -o projected")
    projected = read_table("projected/coordinates.tsv")
    assert list(projected.index) == ["h", "a"]
    assert_close(projected.to_numpy(), read_table("out/coordinates.tsv").to_numpy()[:2], 1e-14)
    assert "would be lost" in run_command("project out new.csv -o out", 1)


def test_project_reads_a_header_with_r_mangled_names(run_command, backend):
    run_command("embed star.csv -o out")
    new = pd.DataFrame(STAR, list("habc"), ["X001", "X1e5", "X1.10", "Åre"])
    new.iloc[:, ::-1].to_csv("new.csv")
    summary = json.loads(
        run_command(f"project out new.csv -o projected --json --backend {backend}")
    )
    assert summary["backend"] == backend
    assert_close(
        read_table("projected/coordinates.tsv").to_numpy(), gpu_pe.load("out").coordinates, 1e-14
    )


def test_project_accepts_raw_objects_and_similarities(run_command):
    names = [f"s{i}" for i in range(30)]
    x = pd.DataFrame(make_points(30), names, list("abcde"))
    x.to_csv("x.csv"), (x @ x.T).to_csv("k.csv")
    x.iloc[:3, ::-1].to_csv("new-x.csv")
    (x @ x.T).assign(own=(x**2).sum(axis=1)).iloc[:3].to_csv("new-k.csv")
    for source, options, extra in [
        ("x", "--metric cityblock --landmarks 12", ""),
        ("k", "--similarities", "--self-similarities own"),
    ]:
        run_command(f"embed {source}.csv -k 3 -o out {options}")
        run_command(f"project out new-{source}.csv -o projected {extra}")
        expected = read_table("out/coordinates.tsv").to_numpy()[:3]
        assert_close(read_table("projected/coordinates.tsv").to_numpy(), expected, 1e-10)


@pytest.fixture
def string_files(tmp_path):
    """Two sets of strings, in FASTA with IDs and as lines without."""
    train = ["A", "AC", "CCA", "GACC"]
    new = ["T", "TC", "CTA", "GATC", "GG", "ACCA"]
    for name, strings in ("train", train), ("reversed", train[::-1]), ("new", new):
        (tmp_path / f"{name}.fa").write_text("".join(f">{s}\n{s}\n" for s in strings))
        (tmp_path / f"{name}.txt").write_text("\n".join(strings))


def test_project_joins_by_the_ids_beside_a_npy_file(run_command, string_files, tmp_path):
    run_command("embed train.fa --metric levenshtein -o raw")
    run_command("project raw new.fa -o expected")
    run_command("distances train.fa --metric levenshtein -o d.npy")
    run_command("embed d.npy -o out")
    assert "n.npy.columns.id" in run_command(
        "distances new.fa reversed.fa --metric levenshtein -o n.npy"
    )
    run_command("project out n.npy -o projected")
    pd.testing.assert_frame_equal(
        read_table("projected/coordinates.tsv"), read_table("expected/coordinates.tsv")
    )
    (tmp_path / "n.npy.id").write_text("one\n")
    assert "n.npy.id has 1 IDs" in run_command("project out n.npy -o projected", 1)


@pytest.mark.parametrize(("extension", "suffix"), [("txt", "tsv"), ("txt", "npy"), ("fa", "tsv")])
def test_transposed_query_distances_are_rejected(run_command, string_files, extension, suffix):
    run_command(f"distances train.{extension} --metric levenshtein -o d.tsv")
    run_command("embed d.tsv -o out")
    run_command(f"distances train.{extension} new.{extension} --metric levenshtein -o n.{suffix}")
    assert "transpose it" in run_command(f"project out n.{suffix} -o projected", 1)
    assert "New objects: 4." in run_command("project out d.tsv -o projected")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("embed star.csv --metric braycurtis", "a distance matrix already"),
        ("embed train.fa", "compare them with --metric"),
        ("embed star.csv --objects-in columns", "give --metric too"),
        (
            "embed train.fa --metric levenshtein --rounding 1",
            "--rounding is for a file of distances",
        ),
    ],
)
def test_mismatched_input_kind_is_rejected(run_command, string_files, line, message):
    assert message in run_command(f"{line} -o out", 1)


def test_a_square_table_can_be_features(run_command):
    assert "Objects: 4." in run_command("embed star.csv --metric euclidean --format table -o out")


def test_stale_output_files_are_kept_and_reported(run_command, tmp_path):
    assert "earlier" not in run_command("embed star.csv -o out --ordination")
    assert "earlier" not in run_command("embed star.csv -o out --ordination -k 2")
    assert "out still holds ordination.txt from an earlier run" in run_command(
        "embed star.csv -o out"
    )
    np.save("stack.npy", [STAR, STAR])
    assert "holds residuals.tsv, model.npz, ordination.txt from" in run_command(
        "embed stack.npy -o out"
    )
    assert (tmp_path / "out" / "model.npz").exists()
    assert "signatures.tsv from" in run_command("embed star.csv -o out")
    pd.DataFrame({"part": list("aabb")}, IDS).to_csv("labels.csv")
    assert "earlier" not in run_command("affine star.csv --metadata labels.csv -o out --nearest")
    assert "nearest.tsv from" in run_command("affine star.csv --metadata labels.csv -o out")


def test_summary_prints_the_proportion_of_the_trace_first(run_command):
    assert run_command("embed star.csv -o out").splitlines()[2].split() == [
        "axis1",
        "2",
        "53.33%",
        "49.61%",
    ]
    assert "proportion of the trace  of the squared norm" in run_command("embed star.csv -o out")
    np.save("d.npy", make_cityblock(300))
    assert "may lie beyond those kept" in run_command("embed d.npy -k 2 -o out")


def test_report_colors_come_from_metadata_or_file_classes(run_command, tmp_path):
    pd.DataFrame({"a": 1, "soil": ["clay", "sand"] * 2}, IDS).to_csv("labels.csv")
    run_command("embed star.csv -o out --metadata labels.csv --column soil")
    np.savetxt("Walk_TRAIN.txt", np.c_[[7171, 8282] * 5, make_points(10)])
    run_command("embed Walk_TRAIN.txt --metric dtw -o walk --report")
    for directory, label in ("out", "clay"), ("walk", "7171"):
        assert label in Page((tmp_path / directory / "report.html").read_text("utf-8")).figures[0]


@pytest.mark.parametrize(
    ("line", "usage", "message"),
    [
        ("embed d.csv", "embed file -o DIR", "required: -o"),
        ("embed d.csv -o points.csv", "embed file -o DIR", "must be a directory"),
        ("project m d.csv -o out --ids x", "project model file -o DIR", "arguments: --ids x"),
        ("cluster d.csv -k 2 -o out --metadata x", "cluster file -k N", "arguments: --metadata x"),
        ("distances x.csv -o d.tsv", "distances file [against] -o PATH", "required: --metric"),
    ],
)
def test_usage_error_has_two_lines(capsys, line, usage, message):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    first, second = capsys.readouterr().err.splitlines()
    assert first.startswith(f"usage: gpu-pe {usage}")
    assert message in second


def test_an_error_is_one_line_and_preserves_existing_output(run_command, tmp_path):
    run_command("embed star.csv -o out")
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    pd.DataFrame(-np.array(STAR), IDS, IDS).to_csv("bad.csv")
    message = run_command("embed bad.csv -o out", 1)
    assert message.count("\n") == 1
    assert "negative" in message
    assert "'001' to '1e5'" in message
    assert "absent.csv" in run_command("embed absent.csv -o out", 1)
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_sigint_while_writing_preserves_existing_output(run_command, tmp_path, monkeypatch):
    run_command("embed star.csv -k 1 -o out")
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}

    def raise_interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(gpu_pe.Embedding, "save", raise_interrupt)
    assert "interrupted" in run_command("embed star.csv -o out", 130)
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


@pytest.mark.parametrize(
    ("input_name", "source", "line"),
    [
        ("coordinates.tsv", "star.csv", "embed coordinates.tsv -o ."),
        ("clusters.tsv", "ids.txt", "cluster d.npy -k 2 --ids clusters.tsv -o ."),
        ("tests.tsv", "star.csv", "groups star.csv --metadata tests.tsv -o ."),
        ("nearest.tsv", "star.csv", "affine star.csv --weights nearest.tsv --nearest -o ."),
        ("predictions.tsv", "star.csv", "classify star.csv --new predictions.tsv -o ."),
        (
            "m.txt",
            "ids.txt",
            "distances train.fa --metric global_alignment --matrix m.txt -o m.txt",
        ),
        ("d.npy.id", "ids.txt", "distances d.npy.gz --metric euclidean -o d.npy"),
        ("d.npy.id", "ids.txt", "cluster d.npy -k 2 -o linked"),
    ],
)
def test_no_input_is_replaced(run_command, string_files, tmp_path, input_name, source, line):
    (tmp_path / "ids.txt").write_text("\n".join("habc"))
    (tmp_path / input_name).write_bytes(contents := (tmp_path / source).read_bytes())
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "clusters.tsv").symlink_to(tmp_path / "d.npy.id")
    assert f"would replace the input {input_name}" in run_command(line, 1)
    assert (tmp_path / input_name).read_bytes() == contents


def test_info(run_command, backend):
    info = json.loads(run_command("info --json"))
    assert "square_matmul.cu" in info["kernels"]
    assert bool(info["gpus"]) != bool(info["gpu_obstacle"])
    assert ("not used" in run_command("info")) == bool(info["gpu_obstacle"])


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert "--json" in text
    assert ("--id-column" in text) == ("--metadata FILE" in text)


def test_small_job_imports_no_large_library(run_command):
    script = (
        "import sys; from gpu_pe.cli.main import main; main('embed star.csv -o out'.split());"
        "print({'cupy', 'numba', 'scipy', 'pandas', 'sklearn', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")


def test_short_classify_does_not_import_numba(run_command):
    ids = [f"s{i}" for i in range(400)]
    np.save("d.npy", make_cityblock(400))
    pd.Series(ids).to_csv("d.npy.id", index=False, header=False)
    pd.DataFrame({"site": list("ab") * 200}, ids).to_csv("labels.csv")
    script = (
        "import sys; from gpu_pe.cli.main import main;"
        "status = main('classify d.npy --metadata labels.csv'.split());"
        "print(status, 'numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("0 False\n")


def test_unencodable_ids_are_escaped(tmp_path):
    (path := tmp_path / "d.csv").write_text(",Åre,b,c\nÅre,0,1,3\nb,1,0,1\nc,3,1,0\n", "utf-8")
    arguments, env = ("-m", "gpu_pe", "diagnose", path), os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"\xc5re" in subprocess.check_output([sys.executable, *arguments], env=env)


@pytest.mark.parametrize(
    ("line", "message"),
    [("--version", "gpu-pe 0."), ("groups d --column a --column b", "one factor")],
)
def test_parser_messages(capsys, line, message):
    with pytest.raises(SystemExit):
        main(line.split())
    assert message in "".join(capsys.readouterr())
