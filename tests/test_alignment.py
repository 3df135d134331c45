from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import orthogonal_procrustes
from scipy.stats import ortho_group

from gpu_pe.backends import choose_backend
from gpu_pe.errors import InputError
from gpu_pe.geometry import procrustes as alignment
from gpu_pe.geometry.batch import embed_batch
from gpu_pe.geometry.embed import embed
from gpu_pe.geometry.procrustes import align
from gpu_pe.sources.distance_matrix import DistanceMatrix
from tests.test_embed_batch import BENT, LINE, STAR, minkowski


def compute_intervals(points, signs):
    differences = points[..., :, None, :] - points[..., None, :, :]
    return (differences**2 * signs[..., None, None, :]).sum(axis=-1)


def make_bootstrap(count, n=9, seed=0):
    """Chebyshev distances of a table, and of resamples of its columns."""
    random = np.random.default_rng(seed)
    table = random.random((n, 12))
    differences = abs(table[:, None] - table)
    return differences.max(axis=2), differences[:, :, random.integers(0, 12, (count, 12))].max(
        axis=3
    ).T


def test_a_rotated_and_translated_copy_aligns_with_the_reference(backend):
    reference = embed(minkowski(12, p=np.inf), None)
    copies = []
    for seed in range(3):
        points = reference.coordinates + seed
        for axes in reference.signs > 0, reference.signs < 0:
            points[:, axes] = points[:, axes] @ ortho_group.rvs(axes.sum(), random_state=seed)
        copies.append(replace(reference, coordinates=points))
    aligned = align(copies, reference, backend=backend)
    np.testing.assert_allclose(aligned.coordinates, [reference.coordinates] * 3, atol=1e-12)
    assert aligned.displacement.max() < 1e-12
    assert aligned.disparity.max() < 1e-24


@pytest.mark.parametrize("k", [1, 3, 5, None])
def test_intervals_are_kept_and_the_fit_is_scipys(backend, monkeypatch, k):
    monkeypatch.setattr(alignment, "_CHUNK_ENTRIES", 400)
    distances, stack = make_bootstrap(20)
    reference, replicates = embed(distances, k), embed_batch(stack, k)
    aligned = align(replicates, reference, backend=backend)
    np.testing.assert_allclose(
        compute_intervals(aligned.coordinates, aligned.signs),
        compute_intervals(replicates.coordinates, replicates.signs),
        atol=1e-12,
    )
    assert aligned.signs[: len(reference.signs)].tolist() == reference.signs.tolist()

    squared = np.zeros((20, 9))
    for index, sign in np.ndindex(20, 2):
        x, y = (
            np.pad(points[:, signs == 1 - 2 * sign], ((0, 0), (0, 9)))[:, :9]
            for points, signs in [
                (replicates.coordinates[index], replicates.signs[index]),
                (reference.coordinates, reference.signs),
            ]
        )
        squared[index] += ((x @ orthogonal_procrustes(x, y)[0] - y) ** 2).sum(axis=1)
    np.testing.assert_allclose(aligned.displacement, np.sqrt(squared.mean(axis=0)))
    np.testing.assert_allclose(aligned.disparity, squared.sum(1) / abs(reference.eigenvalues).sum())


def test_an_axis_that_the_reference_lacks_is_added_and_not_mixed_in(backend):
    aligned = align(embed_batch([BENT, LINE, 0 * LINE]), embed(LINE), backend=backend)
    assert aligned.signs.tolist() == [1, -1]
    np.testing.assert_allclose(aligned.coordinates[0, :, 0], [-1.5, 0, 1.5], atol=1e-12)
    np.testing.assert_allclose(compute_intervals(aligned.coordinates[0], aligned.signs), BENT**2)
    np.testing.assert_allclose(aligned.disparity, [(1 / 6 + 5 / 6) / (14 / 3), 0, 1], atol=1e-12)


def test_repeated_eigenvalues_and_another_centre(backend):
    reference = embed(STAR, center=1)
    aligned = align(
        embed_batch(np.tile(STAR, (2, 3, 1, 1)).astype("f4")), reference, backend=backend
    )
    assert (aligned.coordinates.dtype, aligned.disparity.shape) == (np.float32, (2, 3))
    centroid = reference.coordinates.mean(axis=0)
    np.testing.assert_allclose(aligned.coordinates[1, 2].mean(axis=0), centroid, atol=1e-6)
    np.testing.assert_allclose(
        compute_intervals(aligned.coordinates[1, 2], aligned.signs), STAR**2, atol=1e-5
    )


def test_the_noisiest_object_has_the_largest_displacement(backend):
    random = np.random.default_rng(0)
    points = random.random((15, 3)) + 0.002 * random.standard_normal((30, 15, 3))
    points[:, 4] += 0.1 * random.standard_normal((30, 3))
    stack = abs(points[:, :, None] - points[:, None]).sum(axis=3)
    displacement = align(
        embed_batch(stack, 3), embed(stack.mean(axis=0), 3), backend=backend
    ).displacement
    assert displacement[4] > 2 * np.delete(displacement, 4).max()


def test_objects_are_matched_by_id(backend):
    distances, ids, order = minkowski(5), tuple("abcde"), [3, 0, 4, 1, 2]
    reference = embed(DistanceMatrix(distances, ids), None)
    shuffled = DistanceMatrix(distances[np.ix_(order, order)], tuple(ids[i] for i in order))
    for replicates in embed_batch([shuffled, distances]), [embed(shuffled), embed(distances)]:
        aligned = align(replicates, reference, backend=backend)
        np.testing.assert_allclose(aligned.coordinates, [reference.coordinates] * 2, atol=1e-12)
        assert aligned.ids == ids
    with pytest.raises(InputError, match="missing from replicate 0: 'a'"):
        align([embed(DistanceMatrix(distances, tuple("xbcde")))], reference)


def test_replicates_in_different_orders_need_a_reference_with_ids():
    replicates = embed_batch([DistanceMatrix(BENT, tuple(ids)) for ids in ("abc", "xyz", "bac")])
    with pytest.raises(InputError, match="replicates 0 and 2 have their IDs in different orders"):
        align(replicates, embed(BENT))


@pytest.mark.parametrize(
    ("matrices", "reference", "message"),
    [
        ([LINE, STAR], LINE, "replicate 1 has 4 objects, but the reference has 3"),
        ([STAR, STAR], LINE, "replicate 0 has 4 objects"),
        ([], LINE, "no replicates"),
        ([LINE], 0 * LINE, "no axes"),
    ],
)
def test_incompatible_replicates_are_rejected(matrices, reference, message):
    for replicates in embed_batch(matrices), [embed(single) for single in matrices]:
        with pytest.raises(InputError, match=message):
            align(replicates, embed(reference))


def test_plain_arrays_are_rejected_since_they_have_no_signs():
    with pytest.raises(InputError, match="the result of embed_batch, or a list"):
        align(embed_batch([BENT]).coordinates, embed(BENT))
    with pytest.raises(InputError, match="a result of embed"):
        align(embed_batch([BENT]), embed(BENT).coordinates)


@pytest.mark.cuda
def test_replicates_on_the_device_give_device_results():
    distances, stack = make_bootstrap(4)
    reference, resident = embed(distances, 2), choose_backend("cuda").asarray(stack)
    aligned, expected = (align(embed_batch(s, 2), reference) for s in (resident, stack))
    np.testing.assert_allclose(aligned.coordinates.get(), expected.coordinates, atol=1e-10)
    np.testing.assert_allclose(aligned.displacement.get(), expected.displacement)
