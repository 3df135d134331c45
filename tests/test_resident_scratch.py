"""A resident matrix is multiplied within the scratch memory of its plan."""

import numpy as np

from gpu_pe.backends import CpuBackend
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.sources.resident import ResidentSource
from tests.sources import trace_memory
from tests.spaces import make_cityblock


def test_a_wide_product_uses_panels_under_a_low_memory_limit():
    values, block = make_cityblock(1000), np.random.default_rng(0).normal(size=(65, 1000))
    source = ResidentSource(values, CpuBackend(), panel_entries=50_000)
    scaling = DistanceScaling(False)
    product, peak_bytes = trace_memory(lambda: source.multiply_squared(block, scaling, 0.0, True))
    np.testing.assert_allclose(product, block @ values**2, atol=1e-6)
    assert peak_bytes < values.nbytes / 3
