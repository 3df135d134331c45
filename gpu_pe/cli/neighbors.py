"""Find each object's nearest neighbours.

Writes neighbors.tsv, with a row for each object and neighbour, and graph.npz for
scipy.sparse.load_npz, in which each object is also its own first neighbour.
"""

from argparse import ArgumentParser, Namespace
from functools import partial

from gpu_pe.cli import options
from gpu_pe.cli.inputs import open_dataset
from gpu_pe.cli.outputs import OutputFiles, Summary


def configure_parser(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-k", "--n-neighbors", type=int, default=10, metavar="N", help="how many (default: 10)"
    )
    parser.add_argument(
        "--shortlist",
        type=int,
        metavar="N",
        help="candidates for each object in a round (default: enough for a recall of 0.9)",
    )
    options.add_output(parser)
    options.add_options(parser, "landmarks", "seed")
    options.add_input_options(parser)


def run_command(args: Namespace) -> Summary:
    import numpy as np

    from gpu_pe.analysis.neighbors import build_neighbors_job, find_neighbors

    output, count = OutputFiles(args, ["neighbors.tsv", "graph.npz"]), args.n_neighbors
    keywords = {"landmarks": args.landmarks, "shortlist": args.shortlist}
    with open_dataset(args) as dataset:
        n = dataset.input.n
        if args.dry_run:
            return dataset.summarize_plan(build_neighbors_job(dataset.input, count, **keywords))
        result = find_neighbors(dataset.input, count, seed=args.seed, **keywords)
    from scipy.sparse import save_npz  # a dry run does not need SciPy

    ids = np.array(result.ids, object) if result.ids else np.arange(n)
    table = {
        "id": ids.repeat(count),
        "rank": np.tile(np.arange(1, count + 1), n),
        "neighbor": ids[result.indices.ravel()],
        "distance": result.distances.ravel(),
    }
    output.write(table, partial(save_npz, matrix=result.to_sparse(), compressed=False))
    text = f"Objects: {n:,}. Neighbours of each: {count:,}. Backend: {result.backend}.\n"
    if sample_size := result.recall_sample_size:
        text += f"Approximate: the recall is {result.recall:.1%} on {sample_size:,} random objects."
    else:
        text += "The search was exact."
    fields = {
        "objects": n,
        "neighbors": count,
        "recall": result.recall,
        "recall_sample_size": sample_size,
        "backend": result.backend,
    }
    return output.extend_summary(Summary(text, fields))
