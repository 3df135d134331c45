"""Find protein families from alignment scores, and check them against known ones.

Without known families, it finds four clusters. With no file, the proteins are simulated.
Writes proteins.png.
"""

from argparse import ArgumentParser

import matplotlib.pyplot as plt
import numpy as np
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import cross_val_score

import gpu_pe
from gpu_pe.estimators import KMeans, KreinSVC


def simulate_proteins():
    """Four families of one ancestor, each member with its own substitutions and deletions."""
    random, letters = np.random.default_rng(0), list("ACDEFGHIKLMNPQRSTVWY")

    def mutate_sequence(parent, rate):
        child = np.where(
            random.random(len(parent)) < rate, random.choice(letters, len(parent)), parent
        )
        return child[random.random(len(parent)) > rate / 10]

    ancestor = random.choice(letters, 90)
    founders = [mutate_sequence(ancestor, 0.4) for _ in range(4)]
    proteins = ["".join(mutate_sequence(founder, 0.3)) for founder in founders for _ in range(15)]
    return proteins, np.repeat(list("ABCD"), 15)


def read_proteins(fasta, families, column):
    proteins = gpu_pe.read_objects(fasta, strings=True)
    if families is None:
        return proteins, None
    table = gpu_pe.read_table(families)
    return proteins, table.column(column or table.columns[0], proteins.ids)


parser = ArgumentParser(description=__doc__)
parser.add_argument("fasta", nargs="?", help="the sequences")
parser.add_argument("families", nargs="?", help="a table of their IDs and their families")
parser.add_argument("column", nargs="?", help="the families' column (default: the first)")
args = parser.parse_args()

proteins, families = read_proteins(**vars(args)) if args.fasta else simulate_proteins()
distances = gpu_pe.pairwise_distances(proteins, metric="global_alignment")
print(f"Signature: {gpu_pe.signature(distances)}")

clusters = KMeans(4 if families is None else len(set(families))).fit_predict(distances)
print(f"Cluster sizes: {np.bincount(clusters).tolist()}")
gpu_pe.plot_embedding(gpu_pe.embed(distances, 2), color=clusters, color_name="cluster")
plt.savefig("proteins.png", dpi=150, bbox_inches="tight")

if families is not None:
    agreement = adjusted_rand_score(families, clusters)
    print(f"Agreement with the families (adjusted Rand): {agreement:.2f}")
    accuracy = cross_val_score(KreinSVC(), distances, families).mean()
    print(f"KreinSVC, cross-validated: {accuracy:.1%}")
