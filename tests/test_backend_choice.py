"""The choice of a backend, and the start of CUDA in a restricted environment."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpu_pe
from gpu_pe.backends import BackendRequest, choose_backend
from gpu_pe.backends.cuda import configure_kernel_cache
from gpu_pe.cli.main import main
from tests.spaces import make_cityblock


def test_a_result_does_not_depend_on_earlier_calls():
    script = """
import numpy as np, gpu_pe
x = np.random.default_rng(0).normal(size=(1500, 3)).astype(np.float32)
distances = abs(x[:, None] - x).sum(2)
assert len({gpu_pe.embed(distances, backend="cpu").coordinates.tobytes() for _ in range(20)}) == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_command_loads_kernels_only_for_a_long_job():
    command = BackendRequest("cpu", is_one_shot=True)
    assert choose_backend("cpu").should_use_jit(0.01)
    assert not choose_backend(command, numpy_seconds=0.1).should_use_jit(0.01)
    assert choose_backend(command, numpy_seconds=10).should_use_jit(0.01)


@pytest.mark.cuda
def test_auto_has_a_higher_gpu_threshold_in_a_command():
    command = BackendRequest("auto", is_one_shot=True)
    choices = [("auto", 1e-4), ("auto", 0.3), (command, 0.3), (command, 30)]
    names = [choose_backend(choice, cpu_seconds=seconds).name for choice, seconds in choices]
    assert names == ["cpu", "cuda", "cpu", "cuda"]


@pytest.mark.cuda
def test_without_numba_cuda_only_dependent_jobs_fall_back_to_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr("gpu_pe.backends.cuda.find_spec", lambda name: name != "numba_cuda")
    matrix = choose_backend("cuda").asarray(make_cityblock(9))
    assert gpu_pe.embed(matrix).backend == "cuda"
    assert gpu_pe.embed(matrix, metric="dtw").backend == "cpu"
    with pytest.raises(gpu_pe.BackendError, match="numba-cuda is not installed"):
        gpu_pe.embed(np.eye(3), metric="dtw", backend="cuda")
    assert main(["info"]) == 0
    assert "run on the CPU: numba-cuda is not installed" in capsys.readouterr().out


@pytest.mark.parametrize("is_writable", [True, False])
def test_an_unwritable_kernel_cache_falls_back_to_memory(tmp_path, monkeypatch, is_writable):
    (tmp_path / "file").touch()
    directory = tmp_path / ("directory" if is_writable else "file") / "cache"
    monkeypatch.setenv("CUPY_CACHE_DIR", str(directory))
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "0")
    configure_kernel_cache()
    assert Path(os.environ["CUPY_CACHE_DIR"]).is_dir()
    assert os.environ["CUPY_CACHE_IN_MEMORY"] == ("0" if is_writable else "1")
