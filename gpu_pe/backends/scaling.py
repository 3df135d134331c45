"""The conversion of stored values to scaled squared distances."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from gpu_pe.arrays import Array


@dataclass(frozen=True)
class DistanceScaling:
    """Turns a stored value into a squared distance: times ``scale``, then squared unless it is.

    The scale is a power of two, so it costs no accuracy. It keeps squares within range.
    """

    squared: bool = False
    scale: float = 1.0

    @classmethod
    def from_largest(cls, largest: float, squared: bool) -> Self:
        """The scaling that brings values up to ``largest`` to at most 1."""
        return cls(squared, 2.0 ** -math.frexp(largest)[1])

    @property
    def unit(self) -> float:
        """The squared distance, in the input's units, that a scaled value of 1 represents."""
        return 1 / self.scale if self.squared else (1 / self.scale) * (1 / self.scale)

    def compute_squares(self, values: Array, buffer: Array | None = None) -> Array:
        """A new float64 array, or the start of a flat buffer. Kernels do this in registers."""
        out = None if buffer is None else buffer[: values.size].reshape(values.shape)
        dtype = np.float64 if buffer is None else buffer.dtype
        if self.scale == 1 and not self.squared:
            return np.square(values, out=out, dtype=dtype)
        scaled = np.multiply(values, self.scale, out=out, dtype=dtype)
        if not self.squared:
            scaled *= scaled
        return scaled
