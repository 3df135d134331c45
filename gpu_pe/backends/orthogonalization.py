"""The orthogonalization of a block Lanczos step, for NumPy or CuPy arrays of any width."""

import math

import numpy as np

from gpu_pe.arrays import Array, get_epsilon, is_on_device

# Shrinking the Gram matrix's off-diagonal by this much for each row outweighs its rounding, so
# that the factorization cannot break down (Fukaya et al. 2020, shifted Cholesky QR).
SHRINKAGE = 1e-14
MIN_NOISE = 1e-30  # for the zero matrix; any other has an eigenvalue near 1 or above


def get_relative_noise(block: Array) -> float:
    """The noise to add to each row, relative to the norm of the block's projection on the basis.

    On a matrix of low rank the projection leaves only rounding errors, which may lie inside the
    basis. Noise of the same order keeps the block's rank, so its loss needs no test.
    """
    return 4 * get_epsilon(block.dtype) / math.sqrt(len(block))


def extend_basis(basis: Array, block: Array, noise: Array, projection: Array) -> None:
    """See ``Backend.extend_basis``."""
    width = len(block)
    previous = basis[:-width]
    coefficients = (previous @ block.T).T  # BLAS is faster with the long operand first
    block -= coefficients @ previous
    level = get_relative_noise(block) * np.square(coefficients[:, 1:]).sum() ** 0.5 + MIN_NOISE
    block += level * noise
    block, gram = _orthonormalize_block(block)
    projection[:, :-width], projection[:, -width:] = coefficients, gram
    for _ in range(2):  # past the rank of the matrix, a single round lets errors grow
        block -= (previous @ block.T).T @ previous
        block, gram = _orthonormalize_block(block)
        # A round that changed little is the last. On a GPU, this test would synchronize.
        if not is_on_device(gram) and abs(gram - np.eye(width)).sum() < 0.1:
            break
    basis[-width:] = block


def _orthonormalize_block(block: Array) -> tuple[Array, Array]:
    """One round of Cholesky QR: nearly orthonormal rows, and the block's Gram matrix."""
    rows = block.astype(np.float64, copy=False)
    gram = rows @ rows.T
    shrunk = (1 - SHRINKAGE * len(block)) * gram
    np.fill_diagonal(shrunk, gram.diagonal())
    inverse_factor = np.linalg.inv(np.linalg.cholesky(shrunk))
    return (inverse_factor @ rows).astype(block.dtype, copy=False), gram
