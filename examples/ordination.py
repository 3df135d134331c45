"""An ecologist's ordination: Bray-Curtis between sites, its signed axes, and tests of the groups.

With no file, the sites are simulated. Writes ordination.png.
"""

from argparse import ArgumentParser

import matplotlib.pyplot as plt
import numpy as np

import gpu_pe


def simulate_sites():
    """Three habitats along a gradient of moisture, on which each species has its optimum."""
    random = np.random.default_rng(0)
    moisture = np.repeat([0.3, 0.5, 0.7], 15) + 0.08 * random.normal(size=45)
    counts = random.poisson(20 * np.exp(-(((moisture[:, None] - random.random(40)) / 0.2) ** 2)))
    return counts, np.repeat(["heath", "meadow", "marsh"], 15)


def read_sites(args):
    if args.groups is None:
        parser.error("give the table of groups too")
    sites = (gpu_pe.read_distances if args.distances else gpu_pe.read_objects)(args.sites)
    if not args.distances and sites.ids and sites.ids == sites.features:
        parser.error(f"the columns of {args.sites} are its sites, not species; give --distances")
    table = gpu_pe.read_table(args.groups)
    return sites, table.column(args.column or table.columns[0], sites.ids)


parser = ArgumentParser(description=__doc__)
parser.add_argument("sites", nargs="?", help="counts: a row for each site, a column per species")
parser.add_argument("groups", nargs="?", help="a table of the sites' IDs and their groups")
parser.add_argument("column", nargs="?", help="the groups' column (default: the first)")
parser.add_argument("--distances", action="store_true", help="the first file is a distance matrix")
args = parser.parse_args()

sites, groups = read_sites(args) if args.sites or args.distances else simulate_sites()
distances = sites if args.distances else gpu_pe.pairwise_distances(sites, metric="braycurtis")

embedding = gpu_pe.embed(distances)
print(f"Signature: {embedding.signature}")
gpu_pe.plot_embedding(embedding, color=groups)
plt.savefig("ordination.png", dpi=150, bbox_inches="tight")

test = gpu_pe.permanova(distances, groups)
print(f"PERMANOVA: F = {test.statistic:.3g}, R2 = {test.r_squared:.2f}, p = {test.p_value:.3f}")
test = gpu_pe.permdisp(distances, groups)
print(f"PERMDISP:  F = {test.statistic:.3g}, p = {test.p_value:.3f}")
