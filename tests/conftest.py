import sys
from pathlib import Path

import pytest

from gpu_pe.backends.cuda import get_cuda_unavailable_reason

DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def backend(request):
    """The name of each backend in turn."""
    return request.param


@pytest.fixture(scope="session")
def data():
    """The directory of real matrices and R's values, which are not distributed with the project."""
    if not DATA.is_dir():
        pytest.skip("the reference data are not beside the checkout")
    return DATA


def is_emulated():
    """Whether CuPy is a stand-in that runs kernels on the CPU."""
    return hasattr(sys.modules.get("cupy"), "__cuda_on_cpu__")


def skip_if_emulated(backend, is_slow=True):
    if backend == "cuda" and is_slow and is_emulated():
        pytest.skip("too slow under the emulator")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and get_cuda_unavailable_reason():
        pytest.skip(get_cuda_unavailable_reason())
