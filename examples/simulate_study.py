"""Write the simulated input files of a tutorial in docs/."""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import pandas as pd


def format_newick(tips, random):
    """A balanced tree over the tips, in their order, with random branch lengths."""
    if len(tips) == 1:
        return tips[0]
    middle = len(tips) // 2
    clades = (format_newick(half, random) for half in (tips[:middle], tips[middle:]))
    return "(" + ",".join(f"{clade}:{random.uniform(0.02, 0.3):.3f}" for clade in clades) + ")"


def write_microbiome(directory, random):
    """20 subjects at three body sites. Site, subject and diet affect the taxa; age does not."""
    taxa = [f"asv{index:03}" for index in range(256)]
    subjects, sites = np.divmod(np.arange(60), 3)

    def draw_clade_effects(count, scale):
        return random.normal(0, scale, (count, 32)).repeat(8, axis=1)

    log_abundances = (
        random.normal(0, 1.5, 256)
        + draw_clade_effects(3, 1.2)[sites]
        + draw_clade_effects(20, 0.4)[subjects]
        + draw_clade_effects(2, 0.5)[subjects % 2]
        + random.normal(size=(60, 256)) * np.array([0.5, 1.5, 0.5])[sites, None]  # skin varies most
    )
    abundances = np.exp(log_abundances)
    depths = random.integers(2000, 20000, 60)
    depths[[7, 41]] = 120, 300  # two failed libraries
    counts = random.multinomial(depths, abundances / abundances.sum(axis=1, keepdims=True))

    ids = pd.Index([f"S{index:02}" for index in range(60)], name="sample-id")
    metadata = {
        "subject": [f"P{subject:02}" for subject in subjects],
        "body-site": np.array(["gut", "skin", "tongue"])[sites],
        "diet": np.array(["omnivore", "vegan"])[subjects % 2],
        "age": random.integers(20, 70, 20)[subjects],
    }
    pd.DataFrame(metadata, ids).to_csv(directory / "metadata.tsv", sep="\t")
    pd.DataFrame(counts.T, pd.Index(taxa, name="#OTU ID"), ids).to_csv(
        directory / "table.tsv", sep="\t"
    )
    (directory / "tree.nwk").write_text(format_newick(taxa, random) + ";\n")


def write_series(directory, random):
    """A plateau, a rise or a fall, with a random start and duration, in noise. UCR format."""
    for name, count in ("TRAIN", 4000), ("TEST", 300):
        classes = random.integers(3, size=count)
        steps = np.arange(32) - random.integers(2, 9, (count, 1))
        ramp = steps / random.integers(10, 22, (count, 1))
        shapes = np.choose(classes[:, None], [1, ramp, 1 - ramp]) * ((ramp >= 0) & (ramp <= 1))
        series = 6 * shapes + random.normal(size=(count, 32))
        np.savetxt(directory / f"Shapes_{name}.tsv", np.c_[classes + 1, series], "%.4g", "\t")


def write_genomes(directory, random):
    """Three lineages of 20 isolates, and three new isolates, of which the last is unrelated."""

    def mutate(genome, site_count):
        mutant, sites = genome.copy(), random.choice(len(genome), site_count, replace=False)
        mutant[sites] = (mutant[sites] + random.integers(1, 4, site_count)) % 4
        return mutant

    def write_alignment(name, genomes):
        with (directory / name).open("w") as file:
            for isolate, genome in genomes.items():
                calls = np.where(random.random(len(genome)) < 0.02, "N", bases[genome])
                file.write(f">{isolate}\n{''.join(calls)}\n")

    bases, ancestor = np.array(list("ACGT")), random.integers(4, size=5000)
    founders = {lineage: mutate(ancestor, 60) for lineage in "ABC"}
    genomes = {
        f"{lineage}{index:02}": mutate(founder, random.integers(1, 12))
        for lineage, founder in founders.items()
        for index in range(20)
    }
    write_alignment("core.fasta", genomes)
    new_genomes = {
        "new1": mutate(genomes["A03"], 1),
        "new2": mutate(founders["C"], 5),
        "new3": mutate(ancestor, 150),
    }
    write_alignment("new.fasta", new_genomes)

    ids, calls = pd.Index(genomes, name="id"), np.array(list(genomes.values()))
    pd.DataFrame({"lineage": ids.str[0]}, ids).to_csv(directory / "isolates.tsv", sep="\t")

    loci = np.split(calls, 100, axis=1)
    alleles = np.array([np.unique(locus, axis=0, return_inverse=True)[1] + 1 for locus in loci]).T
    alleles = np.where(random.random(alleles.shape) < 0.02, "LNF", alleles.astype(str))
    profiles = pd.DataFrame(alleles, ids.rename("FILE")).add_prefix("locus")
    profiles.to_csv(directory / "alleles.tsv", sep="\t")

    identities = 100 * (calls[:, None] == calls).mean(axis=2)
    pd.DataFrame(identities, ids, ids).to_csv(directory / "ani.tsv", sep="\t", float_format="%.4f")


STUDIES = {"microbiome": write_microbiome, "series": write_series, "genomes": write_genomes}

parser = ArgumentParser(description=__doc__)
parser.add_argument("study", choices=STUDIES)
parser.add_argument("output_directory", type=Path)
args = parser.parse_args()
args.output_directory.mkdir(parents=True, exist_ok=True)
STUDIES[args.study](args.output_directory, np.random.default_rng(0))
