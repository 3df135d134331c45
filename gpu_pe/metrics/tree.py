"""Phylogenetic trees as flat arrays, and the Newick parser. Nothing here is recursive."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from gpu_pe.errors import InputError
from gpu_pe.ids import find_first_duplicate

_TOKEN = re.compile(r"[^\s(),:;'\[\]]+|'(?:[^']++|'')*+'|\[[^\]]*\]|\S")
# The parser's states, in the order of a node's parts.
_START, _AFTER_CHILDREN, _AFTER_NAME, _AFTER_COLON, _AFTER_LENGTH, _END = range(6)


class Tree:
    """A rooted tree with branch lengths.

    Parameters
    ----------
    parents : (nodes,) array of int
        The index of each node's parent, which must be below its own. Node 0 is the root, with -1.
    lengths : (nodes,) array of float
        The length of the branch above each node, including the root.
    names : sequence of str
        The name of each node, or "". Only the names of tips are used, and they must be unique.

    Examples
    --------
    >>> tree = Tree.from_newick("((a:1,b:2):3,c:4);")
    >>> tree.parents.tolist(), tree.tip_indices
    ([-1, 0, 1, 1, 0], {'a': 2, 'b': 3, 'c': 4})
    """

    def __init__(self, parents: Any, lengths: Any, names: Sequence[str]) -> None:
        parents = np.asarray(parents)
        self.lengths, self.names = np.array(lengths, np.float64), tuple(map(str, names))
        if not parents.shape == self.lengths.shape == (len(self.names),) or not self.names:
            raise InputError("parents, lengths and names must each have one entry for every node")
        is_ordered = parents.dtype.kind == "i" and (parents < np.arange(len(parents))).all()
        if not is_ordered or parents[0] != -1 or (parents[1:] < 0).any():
            raise InputError("parents must be -1 for node 0, and an earlier node for all others")
        self.parents = parents.astype(np.int32)
        for node in np.flatnonzero(~((self.lengths >= 0) & (self.lengths < 1e140)))[:1]:
            name = f" ({self.names[node]!r})" if self.names[node] else ""
            raise InputError(
                "branch lengths must be at least 0 and below 1e140, but the branch above "
                f"node {node}{name} has length {self.lengths[node]:g}"
            )
        tip_names = [self.names[node] for node in self._find_named_tips()]
        if duplicate := find_first_duplicate(tip_names):
            raise InputError(f"the tree has more than one tip named {tip_names[duplicate[0]]!r}")

    def __repr__(self) -> str:
        return f"<Tree of {len(self.names):,} nodes>"

    @cached_property
    def tip_indices(self) -> dict[str, int]:
        """The node index of each named tip."""
        return {self.names[node]: node for node in self._find_named_tips()}

    def to_dict(self) -> dict[str, list[Any]]:
        """The constructor's arguments, as lists that JSON or ``numpy.savez`` can store."""
        parents, lengths = self.parents.tolist(), self.lengths.tolist()
        return {"parents": parents, "lengths": lengths, "names": list(self.names)}

    @classmethod
    def from_newick(cls, text: str) -> "Tree":
        """Parse one tree. A missing length is 0, and underscores in names are kept."""
        parents, lengths, names, node, state = [-1], [0.0], [""], 0, _START
        for index, token in enumerate(_TOKEN.findall(text)):
            if token[0] == "[" and len(token) > 1:
                continue
            is_complete = state not in (_AFTER_COLON, _END)
            if (token == "(" and state == _START) or (token == "," and is_complete and node):
                parents.append(node if token == "(" else parents[node])
                lengths.append(0.0)
                names.append("")
                node, state = len(parents) - 1, _START
            elif token == ":" and state < _AFTER_COLON:
                state = _AFTER_COLON
            elif state == _AFTER_COLON:
                try:
                    lengths[node], state = float(token), _AFTER_LENGTH
                except ValueError:
                    raise _make_syntax_error(text, index) from None
            elif token == ")" and is_complete and node:
                node, state = parents[node], _AFTER_CHILDREN
            elif token == ";" and is_complete and not node:
                state = _END
            elif state < _AFTER_NAME and (len(token) > 1 or token not in "(),;'[]"):
                names[node] = token[1:-1].replace("''", "'") if token[0] == "'" else token
                state = _AFTER_NAME
            else:
                raise _make_syntax_error(text, index)
        if state != _END:
            raise InputError("invalid Newick: the text ends before the tree's final ';'")
        return cls(parents, lengths, names)

    def _find_named_tips(self) -> list[int]:
        child_counts = np.bincount(self.parents[1:], minlength=len(self.parents))
        return [node for node in np.flatnonzero(child_counts == 0).tolist() if self.names[node]]


def as_tree(tree: Any) -> Tree:
    """From a ``Tree``, a scikit-bio ``TreeNode``, or the result of ``Tree.to_dict``."""
    if isinstance(tree, Tree):
        return tree
    if isinstance(tree, Mapping) and set(tree) == {"parents", "lengths", "names"}:
        return Tree(**tree)
    if not hasattr(tree, "preorder"):
        raise InputError(
            "UniFrac needs the parameter tree, a Tree or a scikit-bio TreeNode, "
            f"not {type(tree).__name__}"
        )
    nodes = list(tree.preorder(include_self=True))
    indices = {id(node): index for index, node in enumerate(nodes)}
    return Tree(
        [indices.get(id(node.parent), -1) for node in nodes],
        [node.length or 0.0 for node in nodes],
        ["" if node.name is None else node.name for node in nodes],
    )


def _make_syntax_error(text: str, token_index: int) -> InputError:
    token = next(islice(_TOKEN.finditer(text), token_index, None))
    return InputError(f"invalid Newick: unexpected {token[0]!r:.40} at character {token.end():,}")
