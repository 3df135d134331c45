"""Writes a small example: Bray-Curtis distances between 90 simulated sites, and their habitats.

Usage: python make_demo.py OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import gpu_pe

output_directory = Path(sys.argv[1])
output_directory.mkdir(parents=True, exist_ok=True)

# Each species has its own optimum of moisture and light.
random = np.random.default_rng(0)
habitats = np.repeat(["dune", "meadow", "marsh"], 30)
conditions = np.repeat([[-1.5, 0.5], [0, -0.5], [1.5, 0.3]], 30, 0) + random.normal(0, 0.5, (90, 2))
optima = random.uniform(-2.5, 2.5, (60, 2))
counts = random.poisson(40 * np.exp(-((conditions[:, None] - optima) ** 2).sum(2)))

sites = pd.Index([f"site{number:02}" for number in range(90)], name="id")
distances = gpu_pe.pairwise_distances(counts, metric="braycurtis")
pd.DataFrame(distances, sites, sites).to_csv(output_directory / "distances.csv")
pd.DataFrame({"habitat": habitats}, sites).to_csv(output_directory / "sites.csv")
