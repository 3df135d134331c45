"""Draws overview.png, the figure in the README: python docs/overview.py"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gpu_pe

# Samples from all hours of the day, compared by the hours between them and two noisy features.
random = np.random.default_rng(0)
hours, noise = 24 * random.random(1500), random.normal(size=(1500, 2))
lags = abs(hours[:, None] - hours)
distances = np.minimum(lags, 24 - lags) + gpu_pe.pairwise_distances(noise, metric="cityblock")
embedding = gpu_pe.embed(distances, 12)
negative = int(np.argmin(embedding.signs)) + 1

figure = Figure((11, 3.2), layout="constrained")
spectrum_ax, positive_ax, negative_ax = figure.subplots(1, 3, width_ratios=[0.9, 0.9, 1])
periods = [f"{start}-{start + 4} h" for start in hours.astype(int) // 4 * 4]
gpu_pe.plot_spectrum(embedding, ax=spectrum_ax)
gpu_pe.plot_embedding(embedding, color=periods, ax=positive_ax).get_legend().remove()
gpu_pe.plot_embedding(embedding, axes=(1, negative), color=periods, ax=negative_ax)
spectrum_ax.set_title("The signed spectrum", loc="left")
positive_ax.set_title("What PCoA shows", loc="left")
negative_ax.set_title("An axis that PCoA drops", loc="left")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)
