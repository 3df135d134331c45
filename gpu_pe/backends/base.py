"""The interface of a backend: transfers, memory, and the operations that read distances.

Arrays are in the backend's memory unless they are documented as host arrays. S is ``values``
converted to squared distances by ``scaling``; the rows of ``values`` must be contiguous.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from gpu_pe.arrays import Array
from gpu_pe.backends import orthogonalization
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.errors import TooLargeError
from gpu_pe.memory import format_bytes

if TYPE_CHECKING:
    from gpu_pe.metrics import Metric, Objects

UNCHECKED_BYTES = 1 << 26  # querying the available memory costs more than a job of this size


class RowStatistics(NamedTuple):
    """One pass over a square matrix. A NaN or an infinity in it makes ``sums`` non-finite."""

    sums: np.ndarray
    """(n,) float64, on the host: row sums of S, the squared distances under the scaling."""
    norm_squared: float
    """The sum of the squares of S."""
    largest: float
    """The largest stored value, or 0. This and the next two are not scaled."""
    smallest: float
    """The smallest stored value, or 0."""
    asymmetry: float
    """The largest difference between a value and its transposed entry."""


class StackStatistics(NamedTuple):
    """Each is a (count,) float64 array. A NaN or an infinity makes ``mean`` non-finite."""

    largest: Array
    """The largest stored value, or 0."""
    smallest: Array
    """The smallest stored value, or 0."""
    largest_diagonal: Array
    """This and the next are the same two for the diagonal alone."""
    smallest_diagonal: Array
    asymmetry: Array
    """The largest difference between a value and its transposed entry."""
    mean: Array
    """Of S, the squared distances."""
    norm: Array
    """The Frobenius norm of S."""


def draw_index(key: Any, counter: Any, bound: Any) -> Any:
    """The random index below ``bound`` that ``shuffle_labels`` draws, on every backend.

    The arguments are uint64 arrays, or Numba's scalars.
    """
    z = key + counter * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((z >> np.uint64(32)) * bound) >> np.uint64(32)


class Backend(ABC):
    """One kind of processor. It is passed as an argument, and has no mutable state."""

    name: ClassVar[str]
    memory_name: ClassVar[str]

    @property
    @abstractmethod
    def xp(self) -> Any:
        """The array module: NumPy or CuPy."""

    @abstractmethod
    def asarray(self, array: Any, dtype: Any = None) -> Array:
        """``array`` in this backend's memory. It is not copied if it is there already."""

    @abstractmethod
    def start_download(self, array: Array) -> Callable[[], np.ndarray]:
        """Queue a copy to the host. The returned function waits for that copy alone."""

    @abstractmethod
    def get_available_bytes(self) -> int:
        """The memory that a job can still allocate."""

    def check_memory(self, byte_count: int, description: str, remediation_hint: str) -> None:
        """Raise ``TooLargeError`` if ``byte_count`` exceeds the available memory."""
        if byte_count > UNCHECKED_BYTES and byte_count > (available := self.get_available_bytes()):
            raise TooLargeError(
                f"{description} needs {format_bytes(byte_count)}, but {format_bytes(available)} "
                f"of {self.memory_name} is free; {remediation_hint}"
            )

    @abstractmethod
    def should_use_jit(self, numpy_seconds: float) -> bool:
        """Whether a compiled kernel runs an operation that takes ``numpy_seconds`` in NumPy."""

    @abstractmethod
    def compute_row_statistics(self, values: Array, scaling: DistanceScaling) -> RowStatistics:
        """Validation and row statistics of a square matrix, in one pass."""

    def compute_statistics_and_product(
        self, values: Array, block: Array, scaling: DistanceScaling, shift: float
    ) -> tuple[RowStatistics, Array]:
        """``compute_row_statistics`` and ``block @ (S - shift)``, from one read of the matrix.

        The product is meaningful only if the statistics show a finite, symmetric S of at most 1.
        """
        statistics = self.compute_row_statistics(values, scaling)
        return statistics, self.multiply_squared(values, block, scaling, shift, True)

    def get_block_width(self, n: int, dtype: np.dtype) -> int:
        """The number of vectors that ``multiply_squared`` multiplies most efficiently."""
        return 16 if self.name == "cuda" else 64 // dtype.itemsize

    @abstractmethod
    def compute_panel_statistics(
        self, values: Array, top: int, scaling: DistanceScaling, keys: Array
    ) -> tuple[Array, Array]:
        """For the rows from ``top`` onward: a (4, rows) float64 array, and a (rows,) uint64 one.

        The first holds the sums of S and of its squares, the largest value or 0, and the smallest
        or 0. The second holds the sums of ``sign(j - i) keys[j] (b ^ b >> 32)``, b being an
        entry's bits as a float64.
        """

    @abstractmethod
    def double_center(
        self,
        values: Array,
        scaling: DistanceScaling,
        row_terms: Array,
        column_terms: Array,
        factor: float,
        dtype: Any,
    ) -> Array:
        """``(row_terms[i] + column_terms[j] - S[i, j]) * factor`` in float64, as ``dtype``."""

    @abstractmethod
    def multiply_squared(
        self, values: Array, block: Array, scaling: DistanceScaling, shift: float, symmetric: bool
    ) -> Array:
        """``block @ (S - shift).T``, in float64 if ``block`` is, even for float32 values.

        With ``symmetric``, ``values`` may be only the first rows of S, a multiple of 192 (256 on a
        GPU). They also represent their transpose, and the rest of S - shift counts as zero.
        """

    @abstractmethod
    def multiply_squared_wide(
        self, values: Array, block: Array, scaling: DistanceScaling, symmetric: bool
    ) -> Array:
        """``block @ S.T``, for a block in the dtype of the arithmetic."""

    @abstractmethod
    def multiply_sparse(
        self,
        values: Array,
        weights: Any,
        scaling: DistanceScaling,
        offsets: np.ndarray,
        factor: float,
        dtype: Any,
    ) -> Array:
        """``(weights @ S - offsets[:, None]) * factor``, for SciPy's CSR and host offsets."""

    @abstractmethod
    def multiply_sparse_at_members(
        self, values: Array, weights: Any, scaling: DistanceScaling
    ) -> Array:
        """``weights @ S`` in float64 at each stored entry of a SciPy CSR matrix, in their order."""

    @abstractmethod
    def stream_panels(
        self, panels: Iterator[Array], size: int, dtype: np.dtype
    ) -> Generator[Array, None, None]:
        """Each panel, of at most ``size`` entries, in ``dtype``. It is valid until the next."""

    def extend_basis(self, basis: Array, block: Array, noise: Array, projection: Array) -> None:
        """One block Lanczos step: fill the last b rows of ``basis``, whose other m are orthonormal.

        Parameters
        ----------
        basis : (m + b, n) C-contiguous array
            The new rows are orthonormal, and span the part of ``block`` outside the other rows.
        block : (b, n) array
            Overwritten.
        noise : (b, n) array
            Random rows of unit length, which replace any directions that ``block`` lacks.
        projection : (b, m + b) float64 array
            Receives the block's coefficients on the m rows, then the Gram matrix of its remainder.
        """
        orthogonalization.extend_basis(basis, block, noise, projection)

    @abstractmethod
    def eigh(self, matrix: Array, vectors: bool) -> tuple[Array, Array | None]:
        """Ascending eigenvalues, and vectors in columns if asked for. It may overwrite the matrix.

        Only the lower triangle is read.
        """

    @abstractmethod
    def compute_inertia(self, matrix: Array, tolerance: float) -> tuple[int, int]:
        """How many eigenvalues are above ``tolerance``, and how many below its negative.

        The matrix is symmetric and in float64, and may be overwritten.
        """

    @abstractmethod
    def is_positive_definite(self, matrix: Array) -> bool:
        """By Cholesky's method, in the matrix's own precision. It may be overwritten."""

    @abstractmethod
    def center_batch(self, stack: Array, squared: bool) -> tuple[Array, StackStatistics]:
        """-HSH / 2 in float64, C-contiguous, for each matrix of a (count, n, n) stack of floats."""

    @abstractmethod
    def eigh_batch(self, stack: Array, values: Array, vectors: Array | None) -> int | None:
        """Fill ``values`` (count, n), ascending, and ``vectors`` (count, n, n) unless that is None.

        All are C-contiguous, of one float dtype and not empty. Only lower triangles are read, and
        ``vectors`` may be ``stack`` itself. Returns the index of the first matrix that is not
        finite, does not converge or overflows, if any.
        """

    @abstractmethod
    def compute_pairwise(self, metric: "Metric", x: "Objects", y: "Objects | None" = None) -> Array:
        """The (len(x), len(y)) distances. With no ``y``, those within ``x``: exactly symmetric."""

    @abstractmethod
    def count_triangle_violations(
        self, left: Array, right: Array, limits: Array
    ) -> tuple[int, Array]:
        """The count of sums ``left[i] + right[j]`` below ``limits[i, j]``, and each pair's minimum.

        ``left`` is (m, n), ``right`` (p, n) and ``limits`` (m, p), finite and of one float dtype.
        """

    @abstractmethod
    def shuffle_labels(
        self, labels: Array, order: Array, starts: Array, key: int, first: int, count: int
    ) -> Array:
        """(n, count) int32: in column c, permutation number ``first + c`` of the labels.

        ``order`` lists the objects stratum by stratum; the stratum of ``order[i]`` begins at
        ``starts[i]``. Labels move only within a stratum.
        """

    @abstractmethod
    def compute_within_sums(
        self, values: Array, labels: Array, scaling: DistanceScaling, top: int
    ) -> Array:
        """float64 ``out[i, c]``: the sum of S[i, j] over the j with i's label in column c.

        ``values`` holds whole rows from row ``top`` on, and ``labels`` is (n, count) int32.
        """

    def estimate_quadratic_forms(
        self,
        values: Array,
        labels: Array,
        group_sizes: np.ndarray,
        scaling: DistanceScaling,
        max_square: float,
        top: int,
    ) -> tuple[Array, float]:
        """An estimate of ``compute_within_totals`` with weights ``1 / group_sizes``, and its bound.

        ``group_sizes`` is a host array of two sizes or more, and ``max_square`` is the largest
        entry of S. The bound is on the absolute error of the sum over all panels of the matrix. It
        fails with a probability below 1e-15, over the backend's own randomness, for any data. The
        cost grows with the number of groups: see ``has_fast_quadratic_forms``.
        """
        weights = self.asarray(1 / group_sizes)
        return self.compute_within_totals(values, labels, weights, scaling, top), 0.0

    def has_fast_quadratic_forms(self, n: int, group_count: int) -> bool:
        """Whether ``estimate_quadratic_forms`` is much faster than the exact sums."""
        return False

    @abstractmethod
    def compute_within_totals(
        self,
        values: Array,
        labels: Array,
        group_weights: Array,
        scaling: DistanceScaling,
        top: int,
        /,
    ) -> Array:
        """For each column of labels, the sum of ``group_weights[g] S[i, j]``, i < j in group g.

        The other arguments are those of ``within_sums``.
        """

    @abstractmethod
    def sum_permuted_products(self, fixed: Array, permuted: Array, indices: Array) -> Array:
        """For each row p of ``indices``: the sum of ``fixed[i, j] permuted[p[i], p[j]]``, j < i.

        The matrices are (n, n), of one float dtype, and ``indices`` holds (count, n) int32
        permutations. All are C-contiguous. Products are in that dtype, and sums in float64.
        """
