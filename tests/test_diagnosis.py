import json

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from gpu_pe import DistanceMatrix, InputError, TooLargeError, embed, read_distances
from gpu_pe.analysis.diagnosis import compute, diagnose
from gpu_pe.cli.main import main
from tests.spaces import (
    BENT,
    LINE,
    STAR,
    assert_close,
    compute_commonality,
    compute_minkowski,
    make_cityblock,
    make_cycle,
    make_points,
)


def get_text(result):
    return " ".join(str(result).split())


def compute_negative_fraction(d):
    values = np.linalg.eigvalsh(compute_commonality(d))
    return -values[values < 0].sum() / abs(values).sum()


def make_coarse_cityblock(n, step=0.02):
    """City-block distances, so rounded that each negative eigenvalue is within the tolerance."""
    d = compute_minkowski(np.random.default_rng(0).random((n, 12))) / 4
    return DistanceMatrix((d / step).round() * step, rounding=step)


@pytest.fixture
def small_limits(monkeypatch):
    """So that 300 objects are a large matrix."""
    for name, value in ("MAX_EXACT_OBJECTS", 100), ("SAMPLE_SIZE", 60), ("EIGENVALUE_COUNT", 6):
        monkeypatch.setattr(compute, name, value)


def test_the_star_is_a_metric_but_not_euclidean(backend):
    result = diagnose(STAR, backend=backend)
    assert (result.is_metric, result.is_proto_euclidean, result.backend) == (True, False, backend)
    assert result.negative_fraction == pytest.approx((1 / 17, 1 / 17))
    assert_close(result.eigenvalues, [2, 2, -1 / 4], 1e-12)
    assert_close(result.losses, np.sqrt([65 / 129, 1 / 129, 0]), 1e-12)
    assert_close(result.positive_losses, np.sqrt([65 / 129, 1 / 129]), 1e-12)
    assert (result.axes_for(0.1), result.axes_for(0)) == (2, 3)
    for part in "Metric: yes", "Proto-Euclidean: no", "2 positive, 1 negative, 1 zero", "5.9%":
        assert part in get_text(result)


def test_the_worst_triple_is_named():
    text = get_text(diagnose(DistanceMatrix(np.array(BENT), ("001", r"Åre\1", "1e5"))))
    assert r"'001' to '1e5' is 3, but the path through 'Åre\1' is only 1 + 1" in text


def test_a_slight_violation_is_shown_with_enough_digits():
    long_side = 2.00000001
    assert "is 2.00000001," in get_text(diagnose([[0, 1, long_side], [1, 0, 1], [long_side, 1, 0]]))


@pytest.mark.parametrize("n", [1, 2, 3])
def test_coincident_objects(backend, n):
    result = diagnose(np.zeros((n, n)), backend=backend)
    assert (result.is_metric, result.is_proto_euclidean) == (True, True)
    assert (result.negative_fraction, len(result.losses)) == ((0, 0), 0)
    assert "Axes needed: none" in get_text(result)


@pytest.mark.parametrize("select", ["magnitude", "positive"])
def test_losses_are_those_of_the_embeddings(select):
    d = make_cityblock(40)
    result, full = diagnose(d), compute_commonality(d)
    for k in 1, 4, 9:
        e = embed(d, k, select=select)
        error = np.linalg.norm(full - e.coordinates * e.signs @ e.coordinates.T)
        losses = result.losses if select == "magnitude" else result.positive_losses
        assert losses[k - 1] == pytest.approx(error / np.linalg.norm(full))


@pytest.mark.parametrize("style", ["%.3f", "%.6f", "%.5g"])
def test_text_file_rounding_is_not_diagnosed_as_non_euclidean(tmp_path, style):
    x = make_points(150, 3)
    x[:50, 1:] = 0  # on a line, so that their triangles are flat
    np.savetxt(tmp_path / "d.tsv", compute_minkowski(x, p=2), style, "\t")
    result = diagnose(read_distances(tmp_path / "d.tsv"))
    assert (result.is_metric, result.is_proto_euclidean) == (True, True)
    assert (result.signature.positive, result.negative_fraction) == (3, (0, 0))
    assert result.within_rounding > 100
    assert "rounded to" in get_text(result)


def test_many_negative_axes_within_the_tolerance_are_non_euclidean(backend):
    d = make_coarse_cityblock(200)
    result = diagnose(d, backend=backend)
    assert (result.is_metric, result.signature.negative, result.is_proto_euclidean) == (
        True,
        0,
        False,
    )
    assert result.negative_fraction == pytest.approx([compute_negative_fraction(d.values)] * 2)
    assert "together they are beyond rounding" in get_text(result)


def test_a_non_metric_is_not_euclidean():
    x = np.linspace(0, 1, 100)
    d = abs(x[:, None] - x).round(3)
    d[0, 2] = d[2, 0] = 0.03
    result = diagnose(DistanceMatrix(d, rounding=1e-3))
    assert result.signature.negative == 0
    assert (result.is_metric, result.is_proto_euclidean) == (False, False)


def test_a_file_with_short_decimals_is_exact(tmp_path):
    np.savetxt(tmp_path / "star.tsv", STAR, "%.1f", "\t")
    assert diagnose(read_distances(tmp_path / "star.tsv")).signature.negative == 1


@pytest.mark.parametrize("decimals", [4, None])
def test_similarity_rounding_is_not_diagnosed_as_non_euclidean(decimals):
    x, step = make_points(80, 1), 10.0**-decimals if decimals else 0.0
    kernel = x @ x.T if decimals is None else np.round(x @ x.T, decimals)
    result = diagnose(DistanceMatrix(kernel, rounding=step), similarities=True)
    assert (result.is_metric, result.is_proto_euclidean, result.rounding) == (True, True, step)


def test_duplicates_are_grouped_and_named(backend):
    x = make_points(7)[[0, 1, 2, 1, 3, 0, 1]]
    result = diagnose(DistanceMatrix(compute_minkowski(x), tuple("abcdefg")), backend=backend)
    assert [group.tolist() for group in result.duplicates] == [[1, 3, 6], [0, 5]]
    assert "5 objects in 2 groups. Zero distances join 'b', 'd', 'g'; 'a', 'f'." in get_text(result)


@pytest.mark.parametrize("seed", range(4))
def test_chains_of_zero_distances_make_one_group(backend, seed):
    zero = np.random.default_rng(seed).random((40, 40)) < 0.02
    zero |= zero.T | np.eye(40, dtype=bool)
    labels = connected_components(zero)[1]
    groups = [np.flatnonzero(labels == label).tolist() for label in set(labels)]
    result = diagnose(1.0 - zero, backend=backend).duplicates
    assert sorted(g.tolist() for g in result) == sorted(g for g in groups if len(g) > 1)


@pytest.mark.usefixtures("small_limits")
class TestLargeMatrices:
    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    @pytest.mark.parametrize("space", ["cityblock", "cycle", "non_metric"])
    def test_the_bounds_hold(self, backend, space, dtype):
        d = {
            "cityblock": make_cityblock(300),
            "cycle": make_cycle(300),
            "non_metric": make_cityblock(300) ** 1.5,
        }[space]
        result, values = (
            diagnose(d.astype(dtype), backend=backend),
            np.linalg.eigvalsh(compute_commonality(d)),
        )
        low, high = result.negative_fraction
        assert 0 <= low < compute_negative_fraction(d) < high < 0.5
        assert not result.signature.exact
        assert 6 < result.signature.negative <= (values < -result.signature.tolerance).sum()
        assert 0 < result.signature.positive <= (values > result.signature.tolerance).sum()
        tail = np.sort(values**2)[:-6].sum()
        assert result.losses[-1] == pytest.approx(np.sqrt(tail / (values @ values)), abs=1e-3)
        assert "between" in get_text(result)

    def test_a_sample_gives_none_for_is_metric_and_is_proto_euclidean(self):
        result = diagnose(compute_minkowski(make_points(300, 20), p=2))
        assert (result.is_metric, result.is_proto_euclidean) == (None, None)
        assert result.negative_fraction[0] == 0
        assert "among 60 random objects" in get_text(result)

    def test_axes_within_rounding_do_not_make_the_negative_fraction_exact(self, monkeypatch):
        monkeypatch.setattr(compute, "EIGENVALUE_COUNT", 40)
        for step in 0.005, 0.03:
            result = diagnose(d := make_coarse_cityblock(300, step))
            low, high = result.negative_fraction
            assert low < compute_negative_fraction(d.values) < high
            assert result.is_proto_euclidean is not True
        assert result.signature.exact

    @pytest.mark.parametrize("decimals", [3, 6, 9, 12])
    def test_rounding_is_not_diagnosed_as_non_euclidean(self, decimals):
        d = compute_minkowski(make_points(300, 3), p=2).round(decimals)
        result = diagnose(DistanceMatrix(d, rounding=10.0**-decimals))
        assert (result.is_proto_euclidean, result.negative_fraction) == (True, (0, 0))

    def test_low_rank_is_known_exactly(self):
        result = diagnose(compute_minkowski(make_points(300, 3), p=2))
        assert (result.is_proto_euclidean, result.signature.positive) == (True, 3)
        assert result.losses[-1] == 0

    def test_sampled_violations_report_the_original_objects(self):
        d = make_cityblock(300) ** 2
        d[299], d[:, 299], d[299, 299] = d[7], d[:, 7], 0
        d[7, 299] = d[299, 7] = 0
        result, full = diagnose(d), diagnose(d, exact=True)
        i, via, j, *sides = result.triangles.worst
        assert sides == [d[i, j], d[i, via], d[via, j]]
        assert result.triangles.fraction == pytest.approx(full.triangles.fraction, abs=0.05)
        assert (full.triangles.objects, full.signature.exact) == (300, True)
        assert [group.tolist() for group in result.duplicates] == [[7, 299]]


def test_a_sample_of_a_million_objects_computes_only_its_own_distances():
    x = np.random.default_rng(0).integers(5, size=(1_000_000, 3)).astype(float)
    result = diagnose(x, metric="cityblock", sample=40)
    assert (result.n, result.examined, result.is_metric) == (1_000_000, 40, None)
    assert result.is_proto_euclidean is False
    assert result.duplicates
    assert all((x[group] == x[group[0]]).all() for group in result.duplicates)
    assert "A random sample of 40 of the 1,000,000 objects" in get_text(result)
    assert get_text(result).count("in the sample") == 4


def test_a_memory_map_gives_the_same_diagnosis(tmp_path):
    np.save(tmp_path / "d.npy", d := make_cityblock(90) ** 2)
    assert str(diagnose(np.load(tmp_path / "d.npy", mmap_mode="r"))) == str(diagnose(d))


@pytest.mark.cuda
def test_distances_on_the_device():
    import cupy

    d = make_cityblock(30) ** 2
    assert str(diagnose(cupy.asarray(d))) == str(diagnose(d))


def test_bad_requests_are_rejected():
    with pytest.raises(InputError, match="at least 3"):
        diagnose(LINE, sample=2)
    with pytest.raises(InputError, match="seed"):
        diagnose(LINE, seed=-1)
    with pytest.raises(InputError, match="symmetric"):
        diagnose([[0, 1], [2, 0]])
    with pytest.raises(TooLargeError, match="50,000 objects"):
        diagnose(np.broadcast_to(0.0, (50_000, 50_000)), exact=True)


def test_the_input_is_not_changed():
    d = make_cityblock(20)
    d.flags.writeable = False
    assert diagnose(d).is_metric is True


def test_european_roads(data):
    matrix = read_distances(data / "matrices" / "eurodist.csv")
    result = diagnose(matrix)
    assert (result.signature.positive, result.signature.negative) == (11, 9)
    assert result.eigenvalues[2] == pytest.approx(-2_251_844, abs=1)
    assert result.negative_fraction[0] == pytest.approx(compute_negative_fraction(matrix.values))
    assert "'Athens' to 'Marseilles' is 2,865, but the path through 'Rome'" in get_text(result)


def test_the_command(tmp_path, capsys):
    file = tmp_path / "bent.csv"
    file.write_text(",001,NA,c,d\n001,0,1,3,0\nNA,1,0,1,1\nc,3,1,0,3\nd,0,1,3,0\n")
    assert main(["diagnose", str(file)]) == 0
    assert capsys.readouterr().out == f"{diagnose(read_distances(file))}\n"
    assert main(["diagnose", str(file), "--json"]) == 0
    fields = json.loads(capsys.readouterr().out)
    assert (fields["is_metric"], fields["duplicates"]) == (False, [["001", "d"]])
    assert (fields["triangles"]["violations"], fields["triangles"]["worst"]["via"]) == (2, "NA")
    assert main(["diagnose", str(file), "--sample", "1"]) == 1
    assert "at least 3" in capsys.readouterr().err


@pytest.mark.parametrize("scale", [1e-6, 1, 1e3])
@pytest.mark.parametrize("squared", [False, True])
def test_fifteen_digit_rounding_is_tolerated_but_not_reported(tmp_path, scale, squared):
    x = np.random.default_rng(0).random((10, 2))
    values = scale * np.linalg.norm(x[:, None] - x, axis=2) ** (1 + squared)
    for digits in 15, 7:
        np.savetxt(path := tmp_path / "d.txt", values, f"%.{digits}g")
        result = diagnose(read_distances(path), squared=squared)
        assert (result.signature.positive, result.signature.negative) == (2, 0)
        assert ("rounded to" in str(result)) == (digits == 7)


def test_a_loss_is_a_fraction():
    with pytest.raises(ValueError, match="from 0 to 1"):
        diagnose(STAR).axes_for(5)
