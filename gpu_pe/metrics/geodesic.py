"""The length of the shortest path between two nodes of an undirected sparse graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from gpu_pe.errors import InputError
from gpu_pe.metrics.base import Metric
from gpu_pe.metrics.objects import Objects
from gpu_pe.metrics.sparse import copy_to_csr
from gpu_pe.progress import track_progress
from gpu_pe.threads import split_range

_CHUNK_ENTRIES = 1 << 18
_MAX_LISTED_COMPONENTS = 10


class Graph:
    """A CSR array of edge lengths, in which a stored zero is an edge.

    A job reads the distances from its landmarks one panel at a time, so the last paths that were
    not needed whole are kept in a temporary file.
    """

    def __init__(self, edges: Any) -> None:
        self.edges = edges
        self._last_paths: tuple[np.ndarray, np.ndarray] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self.edges,)

    def has_edges_of(self, other: "Graph") -> bool:
        a, b = self.edges, other.edges
        arrays = (a.indptr, b.indptr), (a.indices, b.indices), (a.data, b.data)
        return a is b or all(np.array_equal(*pair) for pair in arrays)

    def get_cached_paths(self, sources: np.ndarray) -> np.ndarray | None:
        last = self._last_paths
        return last[1] if last and np.array_equal(last[0], sources) else None

    def load_paths(self, sources: np.ndarray) -> np.ndarray:
        """The (len(sources), n) distances to all nodes, mapped from a temporary file."""
        if (paths := self.get_cached_paths(sources)) is None:
            with TemporaryFile() as file:
                file.writelines(chunk.data for _, chunk in self.iterate_paths(sources))
                file.flush()
                shape = len(sources), self.edges.shape[0]
                paths = np.asarray(np.memmap(file, self.edges.dtype, "r", shape=shape))
            self._last_paths = sources, paths
        return paths

    def iterate_paths(self, sources: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Slices of ``sources``, each with its distances to all nodes."""
        from scipy.sparse.csgraph import dijkstra

        edges = self._connected_edges
        with track_progress("shortest paths", len(sources), "nodes") as advance:
            for rows in split_range(len(sources), _CHUNK_ENTRIES // edges.shape[0]):
                paths = dijkstra(edges, directed=False, indices=sources[rows])
                yield rows, np.ascontiguousarray(paths, self.edges.dtype)
                advance(len(paths))

    @cached_property
    def _connected_edges(self) -> Any:
        """Validated on first use, since the edges of new nodes need not form a graph."""
        from scipy.sparse.csgraph import connected_components

        if self.edges.shape[0] != self.edges.shape[1]:
            raise InputError(
                f"a graph must be a square matrix, but the shape is {self.edges.shape}"
            )
        edges = self.edges.astype(np.float64, copy=False)
        count, labels = connected_components(edges, directed=False)
        if count > 1:
            sizes = np.bincount(labels)
            largest_sizes = np.sort(sizes)[::-1][:_MAX_LISTED_COMPONENTS]
            listed = ", ".join(f"{size:,}" for size in largest_sizes)
            raise InputError(
                f"the graph is disconnected: it has {count:,} components, of sizes {listed}"
                f"{', ...' * (count > _MAX_LISTED_COMPONENTS)}, and node "
                f"{(labels != sizes.argmax()).argmax()} is outside the largest; add edges, or "
                "keep one component"
            )
        return edges


@dataclass(frozen=True, eq=False)
class Nodes(Objects):
    """Rows of a graph's matrix. ``values`` is a placeholder that gives the distances' dtype."""

    graph: Graph = field(kw_only=True, repr=False)

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {name: getattr(self.graph.edges, name) for name in ("data", "indices", "indptr")}
        return arrays | {"kind": np.array(self.kind), "nodes": self.source_indices}


def restore_objects(arrays: Mapping[str, np.ndarray]) -> Objects:
    """The inverse of ``to_arrays``, for nodes and for all other objects."""
    if str(arrays["kind"]) != "nodes":
        return Objects.from_arrays(arrays)
    from scipy.sparse import csr_array

    shape = (len(arrays["indptr"]) - 1,) * 2
    edges = csr_array((arrays["data"], arrays["indices"], arrays["indptr"]), shape)
    return Geodesic().prepare_objects(edges).take(arrays["nodes"])


class Geodesic(Metric):
    """An edge that is stored in both directions has the smaller length.

    The rows of a second matrix are new nodes, with edges to the nodes of the graph.
    """

    name = "geodesic"

    def prepare_objects(self, data: Any) -> Objects:
        if isinstance(data, Nodes):
            return data
        from scipy.sparse import issparse

        if not issparse(data) or data.ndim != 2 or 0 in data.shape:
            raise InputError(
                "the metric geodesic needs a graph as a nonempty SciPy sparse matrix of edge "
                f"lengths, not {type(data).__name__}"
            )
        edges = copy_to_csr(data, "edge lengths")
        for entry in np.flatnonzero(~np.isfinite(edges.data) | (edges.data < 0))[:1]:
            raise InputError(
                "edge lengths must be finite and not negative, but the edge from node "
                f"{edges.indptr.searchsorted(entry, 'right') - 1} to node {edges.indices[entry]} "
                f"has {edges.data[entry]:g}"
            )
        n = edges.shape[0]
        return Nodes(np.zeros((n, 1), edges.dtype), np.arange(n + 1), "nodes", graph=Graph(edges))

    def estimate_pair_seconds(self, x: Objects, y: Objects) -> float:
        """0, so that "auto" selects the CPU, which finds the paths for both backends."""
        return 0.0

    def compute_distances(self, x: Any, y: Any, is_symmetric: bool) -> np.ndarray:
        """Between two sets of ``Nodes``, by Dijkstra's algorithm from the smaller set."""
        graph, rows, columns = y.graph, x.source_indices, y.source_indices
        if not (len(rows) and len(columns)):
            return np.empty((len(rows), len(columns)))
        if not graph.has_edges_of(x.graph):
            return _compute_query_distances(x, y)
        if len(rows) < len(columns) and graph.get_cached_paths(columns) is None:
            return _compute_node_distances(graph, rows, columns)
        if not is_symmetric:
            return np.ascontiguousarray(_compute_node_distances(graph, columns, rows).T)
        out = _compute_node_distances(graph, rows, columns)
        for i in range(len(out)):  # the two directions add a path's edges in opposite orders
            out[i, :i] = out[:i, i]
        return out


def _compute_node_distances(graph: Graph, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    if len(targets) < graph.edges.shape[0]:
        return graph.load_paths(sources).take(targets, 1)
    out = np.empty((len(sources), len(targets)), graph.edges.dtype)
    for rows, paths in graph.iterate_paths(sources):
        out[rows] = paths.take(targets, 1)
    return out


def _compute_query_distances(x: Nodes, y: Nodes) -> np.ndarray:
    """A path from a new node starts with one of its edges, and then stays in the graph."""
    edges, node_count = x.graph.edges[x.source_indices], y.graph.edges.shape[1]
    if edges.shape[1] != node_count:
        raise InputError(
            f"new nodes need a column for each of the graph's {node_count:,} nodes, but their "
            f"shape is {x.graph.edges.shape}"
        )
    for index in np.flatnonzero(np.diff(edges.indptr) == 0)[:1]:
        raise InputError(f"the new node {x.source_indices[index]} has no edge to the graph")
    out = np.empty((len(x), len(y)), np.result_type(x.dtype, y.dtype))
    for column, paths in enumerate(y.graph.load_paths(y.source_indices)):
        out[:, column] = np.minimum.reduceat(paths[edges.indices] + edges.data, edges.indptr[:-1])
    return out
