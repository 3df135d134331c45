"""Reads a phylogenetic tree."""

from gpu_pe.atomic import PathLike
from gpu_pe.errors import InputError, TooLargeError
from gpu_pe.io.formats.containers import open_payload
from gpu_pe.io.options import Options
from gpu_pe.memory import format_bytes, get_available_host_bytes
from gpu_pe.metrics import Tree

_NODE_BYTES = 100  # the parser's lists and the tree's arrays, without the names


def read_tree(path: PathLike, *, encoding: str = "utf-8") -> Tree:
    """Read one rooted tree, for the parameter ``tree`` of the UniFrac metrics.

    Parameters
    ----------
    path : path
        Newick text, which may be compressed, or a QIIME 2 .qza archive.
    encoding : str
        Of text that has no byte-order mark.
    """
    with open_payload(path, Options(encoding=encoding), ("tree.nwk",)) as file:
        text = b"".join(block.content for block in file.read_blocks()).decode()
        _check_tree_size(text, path)
        try:
            return Tree.from_newick(text)
        except InputError as error:
            raise file.make_error(str(error)) from None


def _check_tree_size(text: str, path: PathLike) -> None:
    node_count = text.count("(") + text.count(",") + 1
    if (byte_count := _NODE_BYTES * node_count) > (available_bytes := get_available_host_bytes()):
        raise TooLargeError(
            f"{path}: a tree of {node_count:,} nodes needs {format_bytes(byte_count)} of memory, "
            f"and {format_bytes(available_bytes)} is free; prune it to the table's features"
        )
