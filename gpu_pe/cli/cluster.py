"""Split the objects into k clusters, by k-means on their distances.

Writes clusters.tsv: each object's cluster, and its signed squared distance to that centroid.
"""

from argparse import ArgumentParser, Namespace

from gpu_pe.cli import options
from gpu_pe.cli.inputs import open_dataset
from gpu_pe.cli.outputs import OutputFiles, Summary


def configure_parser(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-k", "--n-clusters", type=int, required=True, metavar="N", help="how many clusters"
    )
    parser.add_argument(
        "--n-init", type=int, default=10, metavar="N", help="keep the best of N runs (default: 10)"
    )
    options.add_output(parser)
    options.add_options(parser, "landmarks", "seed")
    options.add_input_options(parser)


def run_command(args: Namespace) -> Summary:
    import numpy as np

    from gpu_pe.analysis.embedded import choose_axis_count
    from gpu_pe.analysis.kmeans import build_kmeans_job, kmeans
    from gpu_pe.geometry.embed import build_embedding_job

    output = OutputFiles(args, ["clusters.tsv"])
    with open_dataset(args) as dataset:
        n = dataset.input.n
        if args.dry_run:
            job = build_kmeans_job(n, args.n_clusters, args.n_init)
            if args.landmarks is not None:
                axis_count = choose_axis_count(args.landmarks, dataset.input)
                job = build_embedding_job(dataset.input, axis_count, args.landmarks)
            return dataset.summarize_plan(job)
        result = kmeans(
            dataset.input,
            args.n_clusters,
            n_init=args.n_init,
            landmarks=args.landmarks,
            seed=args.seed,
        )
    columns = {"id": result.ids or range(n), "cluster": result.labels + 1}
    output.write(columns | {"squared_distance": result.squared_distances})
    sizes = np.bincount(result.labels).tolist()
    text = (
        f"Objects: {n:,}. Clusters: {len(sizes):,}, of sizes {', '.join(map(str, sizes))}.\n"
        f"Sum of squares within clusters: {result.inertia:.7g}. Backend: {result.backend}."
    )
    fields = {"objects": n, "sizes": sizes, "inertia": result.inertia, "backend": result.backend}
    summary = Summary(text, fields)
    if result.embedding is not None:
        line = f"Approximate, from an embedding with {len(result.embedding.eigenvalues):,} axes."
        summary = summary.extend(line, axes=len(result.embedding.eigenvalues))
    return output.extend_summary(summary)
