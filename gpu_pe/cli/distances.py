"""Compute the distances between raw objects: rows of a table, series or sequences.

The matrix is written in blocks, so it may be larger than memory.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gpu_pe.cli import options
from gpu_pe.cli.outputs import OutputFiles, Summary
from gpu_pe.errors import InputError

_HDF5_SUFFIXES = ".h5", ".hdf5"


def configure_parser(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a feature table, UCR or .ts series, or FASTA")
    parser.add_argument(
        "against", type=Path, nargs="?", help="objects for the columns (default: the same)"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="PATH",
        help="a .tsv file; .npy or .h5, for a large matrix; or a directory for distances.tsv",
    )
    parser.add_argument("--float32", action="store_true", help="half the size, to seven digits")
    options.add_options(parser, "backend", "scheduler", "seed")
    options.add_metric_options(parser, required=True)
    options.add_number_options(parser, matrix=False)


def run_command(args: Namespace) -> Summary:
    import numpy as np

    from gpu_pe.backends import choose_backend
    from gpu_pe.backends.tiling import get_result_layout
    from gpu_pe.cli import reading
    from gpu_pe.geometry.pairwise import iterate_distance_blocks, iterate_distance_panels
    from gpu_pe.io.id_files import list_id_files
    from gpu_pe.io.writers import (
        check_disk_space,
        round_values,
        write_blocks,
        write_hdf5,
        write_ids,
        write_matrix,
    )

    path = _resolve_output_path(args.output)
    is_npy, is_hdf5 = path.suffix == ".npy", path.suffix in _HDF5_SUFFIXES
    if is_hdf5 and args.against:
        raise InputError("HDF5 output is for one set of objects; for two, name a .npy or .tsv file")
    if args.scheduler and not (is_npy or is_hdf5):
        raise InputError("--scheduler returns blocks in any order; name a .npy or .h5 file")
    id_files = list(list_id_files(path.name))
    # An existing file of column IDs is rewritten, or it would be stale.
    has_column_ids = args.against or path.with_name(id_files[1]).exists()
    id_files = id_files[: 2 if has_column_ids else 1] if is_npy else []
    output = OutputFiles(args, [path.name, *id_files], path.parent)
    if (metric := reading.resolve_metric_option(args)) is None:
        raise InputError("--metric must name a metric, not 'precomputed'")
    x = reading.load_objects(args.file, metric, args)
    y = args.against and reading.load_objects(args.against, metric, args)
    shape, dtype = get_result_layout(x, y)
    dtype = np.dtype(np.float32) if args.float32 else dtype
    backend = choose_backend(
        "cpu" if args.scheduler else options.get_backend_request(args),
        cpu_seconds=metric.estimate_cpu_seconds(x, y),
        needs_numba_cuda=True,
    )
    ids = [objects.ids or tuple(map(str, range(len(objects)))) for objects in (x, y or x)]
    with options.connect_scheduler(args) as client, output.stage() as get_path:
        check_disk_space(path, shape, dtype.itemsize if is_npy or is_hdf5 else 4)
        for name, axis_ids in zip(id_files, ids, strict=False):
            write_ids(get_path(name), axis_ids)
        if is_npy or is_hdf5:
            if client is None:
                blocks = iterate_distance_blocks(metric, x, y, backend)
            else:
                from gpu_pe.sources.distributed.source import iterate_cluster_blocks

                blocks = iterate_cluster_blocks(client, metric, x, y, args.backend)
            blocks = ((i, j, round_values(block, dtype)) for i, j, block in blocks)
            if is_hdf5:
                write_hdf5(get_path(path.name), ids[0], dtype, blocks)
            else:
                write_blocks(get_path(path.name), shape, dtype, blocks)
        else:
            panels = iterate_distance_panels(metric, x, y, backend)
            panels = (round_values(panel, dtype) for panel in panels)
            write_matrix(get_path(path.name), panels, *ids)
    (m, n), backend_name = shape, "cluster" if args.scheduler else backend.name
    # The summary names the files of the tree and the taxa, not their content.
    paths = {name: str(value) for name in ("tree", "taxa") if (value := getattr(args, name))}
    text = f"Distances: {m:,} x {n:,}. Metric: {metric.name}. Backend: {backend_name}."
    fields = {
        "rows": m,
        "columns": n,
        "metric": metric.name,
        "metric_params": metric.params | paths,
        "dtype": dtype.name,
        "backend": backend_name,
        "output": str(path),
    }
    return output.extend_summary(Summary(text, fields))


def _resolve_output_path(output: Path) -> Path:
    if output.is_dir() or not output.suffix:
        return output / "distances.tsv"
    if output.suffix not in (".npy", ".tsv", ".txt", *_HDF5_SUFFIXES):
        raise InputError(
            f"cannot write {output}: name a .tsv file, a .npy file, a .h5 file or a directory"
        )
    return output
