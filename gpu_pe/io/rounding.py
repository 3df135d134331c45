"""Infers the step to which a file's values were rounded."""

from collections import Counter
from decimal import Decimal

import numpy as np

_SAMPLE_SIZE = 30_000
_DISTINCT_COUNT = 150  # values whose digits are counted, beside the ten largest
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_FLOAT64_DIGITS = 16


def infer_rounding(values: np.ndarray) -> float:
    """The coarsest step in use; 0 for full precision, or fewer than three decimals.

    With a fixed number of significant digits, that is the step of the largest values.

    Examples
    --------
    >>> infer_rounding(np.array([[0.1234, 12.5678, 1.0]])), infer_rounding(np.array([[1.0, 2.25]]))
    (0.0001, 0.0)
    """
    sample = np.sort(np.abs(_sample_entries(values, _SAMPLE_SIZE)))
    sample = sample[np.isfinite(sample)]
    sample = sample[np.diff(sample, prepend=0) > 0]  # numpy.unique takes 7 ms to import numpy.ma
    sample = np.append(_sample_entries(sample, _DISTINCT_COUNT), sample[-10:])
    decimals = [Decimal(repr(value)).normalize().as_tuple() for value in set(sample.tolist())]
    min_exponent = min((int(decimal.exponent) for decimal in decimals), default=0)
    if min_exponent > -3:
        return 0.0
    digits = max(len(decimal.digits) for decimal in decimals)
    exponents = Counter(
        int(decimal.exponent) for decimal in decimals if len(decimal.digits) == digits
    )
    # One or two values may end in zeros by chance, and so seem coarser than they are.
    exponent = max(
        (exponent for exponent, count in exponents.items() if count > 2), default=min(exponents)
    )
    step = 0.0 if digits >= _FLOAT64_DIGITS else float(f"1e{exponent}")
    return max(step, _infer_float32_step(sample)) if digits >= 8 else step


def _sample_entries(values: np.ndarray, count: int) -> np.ndarray:
    """At most ``count`` entries. A golden-ratio stride favors no row, column or diagonal."""
    if values.size <= count:
        return values.ravel()
    steps = np.arange(count) * _GOLDEN_RATIO
    return values.take(((steps - np.floor(steps)) * values.size).astype(np.int64))


def _infer_float32_step(sample: np.ndarray) -> float:
    """Single-precision values print with more digits than they have."""
    if sample.max() > np.finfo(np.float32).max or len(sample) < 10:
        return 0.0
    single = sample.astype(np.float32)
    formatters = str, "{:.9g}".format
    if (single == sample).all() or any(
        all(
            float(formatter(rounded)) == value
            for rounded, value in zip(single, sample, strict=True)
        )
        for formatter in formatters
    ):
        return float(np.spacing(single.max()))
    return 0.0
