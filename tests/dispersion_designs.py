"""Simulated studies that measure the level and the power of PERMDISP."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from gpu_pe import pairwise_distances, permdisp


class SimulatedDesign(NamedTuple):
    """Each group is ``shift`` from the previous one. The first is scaled by ``spread``."""

    sizes: tuple
    data: str
    feature_count: int
    shift: float
    spread: float = 1


DESIGNS = [
    SimulatedDesign(*row)
    for row in [
        ((15, 15), "normal", 2, 20),
        ((20, 20), "normal", 5, 20),
        ((10, 40), "normal", 200, 0),
        ((10, 40), "normal", 200, 20),
        ((5, 5, 30), "normal", 20, 10),
        ((3, 3, 3), "normal", 200, 0),
        ((3, 4, 4), "normal", 200, 20),
        ((2, 20), "normal", 20, 20),
        ((1, 10, 10), "normal", 20, 20),
        ((4, 4, 4), "normal", 2, 20),
        ((12, 12), "paired", 20, 20),
        ((5, 5), "paired", 200, 20),
        ((12, 24), "unbalanced strata", 20, 20),
        ((6, 12), "unbalanced strata", 200, 20),
        ((10, 20), "Bray-Curtis", 40, 1),
        ((10, 20), "DTW", 16, 3),
        ((5, 5, 5, 5), "log-normal", 2, 20),
        ((10, 10, 10, 10), "log-normal", 2, 20),
        ((15, 15), "log-normal", 2, 20),
        ((8, 24), "normal", 2, 20, 2),
        ((10, 40), "normal", 200, 20, 1.1),
        ((5, 5, 5, 5), "normal", 5, 20, 2),
        ((12, 12), "paired", 20, 20, 1.5),
        ((15, 15), "log-normal", 5, 20, 2),
    ]
]


def simulate_study(design, random):
    """Distances, groups and strata. With ``spread`` 1 the groups' dispersions are equal."""
    groups, strata = np.repeat(np.arange(len(design.sizes)), design.sizes), None
    points = random.normal(size=(len(groups), design.feature_count))
    if design.data == "Bray-Curtis":  # the same abundances, of other species
        means = np.linspace(0, 4, design.feature_count)
        profiles = np.array([means, means[::-1]])[groups] * design.shift
        counts = random.poisson(np.exp(profiles + points))
        return cdist(counts, counts, "braycurtis"), groups, None
    if design.data == "DTW":  # random walks with opposite trends
        trends = np.outer(2 * groups - 1, np.linspace(0, design.shift, design.feature_count))
        return pairwise_distances(points.cumsum(1) + trends, metric="dtw"), groups, None
    if design.data == "log-normal":
        points = np.exp(points)
    points[groups == 0] *= design.spread
    points[:, 0] += design.shift * groups
    if design.data == "paired":
        strata = np.arange(len(groups)) % design.sizes[0]
    elif design.data == "unbalanced strata":  # each group has two thirds in its own stratum
        strata = (groups + (np.arange(len(groups)) % 3 == 0) * (1 + np.arange(len(groups)) % 2)) % 3
    if strata is not None:
        points += 2 * random.normal(size=(strata.max() + 1, design.feature_count))[strata]
    return cdist(points, points), groups, strata


def simulate_rejection_rate(design, simulation_count, center="centroid"):
    """The fraction of studies with p <= 0.05, from 99 permutations each."""
    random, rejections = np.random.default_rng(0), 0
    for seed in range(simulation_count):
        distances, groups, strata = simulate_study(design, random)
        options = {"center": center, "strata": strata, "seed": seed, "backend": "cpu"}
        result = permdisp(distances, groups, 99, **options)
        rejections += result.p_value <= 0.05
    return rejections / simulation_count
