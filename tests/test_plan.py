"""The plan: a pure function of sizes, the budget that it keeps, and the dry run."""

import json

import numpy as np
import pytest

import gpu_pe
from gpu_pe import memory
from gpu_pe.cli.main import main
from gpu_pe.errors import InputError, TooLargeError
from gpu_pe.sources.input import Input
from gpu_pe.sources.plan import BAND_ROWS, Job, MatrixInfo, MemoryBudget, make_plan
from tests.sources import force_jit, trace_memory
from tests.spaces import make_cityblock, make_points

GB = 10**9
JOB = Job("embedding", GB // 5, solver="block Lanczos")


def make_matrix_info(origin, in_place=False, n=100_000):
    return MatrixInfo(n, n, 4, origin, in_place)


@pytest.mark.parametrize(
    ("matrix_info", "backend", "available_gb", "host", "residency"),
    [
        (make_matrix_info("array", True), "cpu", 2, 2, "in place"),
        (make_matrix_info("array"), "cpu", 64, 64, "resident"),
        (make_matrix_info("array"), "cpu", 16, 16, "streamed"),
        (make_matrix_info("array"), "cuda", 80, 8, "resident"),
        (make_matrix_info("array"), "cuda", 24, 8, "device triangle"),
        (make_matrix_info("array"), "cuda", 16, 8, "streamed"),
        (make_matrix_info("file"), "cuda", 22, 1, "device triangle"),
        (make_matrix_info("cheap metric"), "cuda", 22, 1, "device triangle"),
        (make_matrix_info("costly metric"), "cuda", 22, 1, "device triangle"),
        (make_matrix_info("file", True), "cpu", 64, 64, "in place"),
        (make_matrix_info("file", True), "cpu", 16, 16, "streamed"),
        (make_matrix_info("file"), "cpu", 512, 512, "streamed"),
        (make_matrix_info("costly metric"), "cpu", 64, 64, "resident"),
        (make_matrix_info("costly metric"), "cpu", 32, 32, "triangle"),
        (make_matrix_info("costly metric"), "cuda", 16, 32, "triangle"),
        (make_matrix_info("cheap metric"), "cpu", 32, 32, "triangle"),
        (make_matrix_info("cheap metric"), "cpu", 16, 16, "recomputed"),
        (make_matrix_info("cheap metric"), "cuda", 16, 512, "recomputed"),
    ],
)
def test_residency_of_a_40_gb_matrix(matrix_info, backend, available_gb, host, residency):
    assert (
        make_plan(JOB, matrix_info, MemoryBudget(backend, available_gb * GB, host * GB)).residency
        == residency
    )


def test_a_file_stays_cached_beyond_an_rlimit():
    plan = make_plan(
        JOB, make_matrix_info("file", True), MemoryBudget("cpu", 2 * GB, cache_size=20 * GB)
    )
    assert plan.memory_bytes < 2 * GB
    assert 17 * GB < plan.kept_rows * 400_000 < 20 * GB


def test_the_first_bands_of_the_triangle_stay_on_the_gpu():
    plan = make_plan(JOB, make_matrix_info("array"), MemoryBudget("cuda", 16 * GB, GB))
    kept_bytes = sum(
        4 * (rows.stop - rows.start) * (10**5 - rows.start) for rows in plan.kept_bands
    )
    assert 14 * GB < kept_bytes < plan.memory_bytes <= 16 * GB
    assert plan.kept_rows == plan.kept_bands[-1].stop > 45_000
    assert plan.panel_rows % BAND_ROWS["cuda"] == plan.kept_rows % plan.panel_rows == 0
    assert "rows stay in GPU memory, from the diagonal onward" in str(plan)


def test_a_shard_keeps_whole_rows_on_the_gpu():
    shard = MatrixInfo(100_000, 100_000, 4, "file", is_shard=True)
    plan = make_plan(JOB, shard, MemoryBudget("cuda", 24 * GB, GB))
    assert (plan.residency, plan.kept_bands) == ("streamed", ())
    assert 22 * GB < plan.kept_rows * 400_000 < 24 * GB


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_an_expensive_metric_is_rejected_rather_than_recomputed(backend):
    with pytest.raises(TooLargeError, match=r"needs 21.\d GB, but 16 GB.*landmarks.*gpu-pe dist"):
        make_plan(JOB, make_matrix_info("costly metric"), MemoryBudget(backend, 16 * GB, 16 * GB))


def test_no_plan_exceeds_its_budget():
    random, plan_count = np.random.default_rng(0), 0
    origins = "array", "file", "chunks", "cheap metric", "costly metric"
    for _ in range(3000):
        n, size, host, workspace = (int(10 ** random.uniform(0, top)) for top in (6, 12, 12, 8))
        origin, backend = origins[random.integers(5)], ("cpu", "cuda")[random.integers(2)]
        matrix_info = make_matrix_info(origin, origin in origins[:2] and random.random() < 0.5, n)
        budget = MemoryBudget(
            backend, size, size if backend == "cpu" else host, int(random.integers(1, 65))
        )
        try:
            plan = make_plan(
                Job("a job", workspace, is_on_demand=random.random() < 0.1), matrix_info, budget
            )
        except TooLargeError:
            continue
        plan_count += 1
        assert workspace <= plan.memory_bytes <= size
        assert 1 <= plan.panel_rows <= n
        assert 0 <= plan.kept_rows <= n
        assert (origin, plan.residency) != ("costly metric", "recomputed")
    assert plan_count > 1000


@pytest.mark.parametrize("kind", ["float16", "strided", "lingoes", "cityblock", "dtw"])
def test_a_budget_is_enforced_for_a_small_job(kind, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # each thread has its own scratch
    x = make_points(2000).astype(np.float32)
    whole = gpu_pe.pairwise_distances(x, metric="cityblock")
    data, metric, budget = {
        "float16": (whole.astype(np.float16), "precomputed", 9e6),
        "strided": (np.repeat(whole, 2, 1)[:, ::2], "precomputed", 9e6),
        "lingoes": (whole.astype(">f4"), "precomputed", 14e6),
        "cityblock": (x, "cityblock", 9e6),
        "dtw": (x, "dtw", 15.9e6),
    }[kind]
    options = {"metric": metric, "memory": budget, "backend": "cpu"}
    options["correction"] = kind if kind == "lingoes" else None
    force_jit(monkeypatch)
    peak = trace_memory(lambda: gpu_pe.embed(data, 3, **options))[1]
    assert peak < budget < whole.nbytes


def test_a_budget_rejects_a_small_job():
    with pytest.raises(TooLargeError, match=r"needs 1.6\d MB, but 1 MB of memory is allowed"):
        gpu_pe.embed(make_cityblock(200), memory="1MB")


@pytest.mark.cuda
def test_auto_selects_the_cpu_when_gpu_memory_is_insufficient(monkeypatch):
    monkeypatch.setattr(
        "gpu_pe.backends.cuda.backend.CudaBackend.get_available_bytes", lambda self: 1000
    )
    job = Job("a job", 10**6, other_cpu_seconds=100)
    assert Input(make_cityblock(20)).plan(job).budget.backend == "cpu"
    with pytest.raises(TooLargeError, match="of GPU memory is free"):
        Input(make_cityblock(20), backend="cuda").plan(job)


@pytest.mark.parametrize(
    ("size", "expected"),
    [("8GB", 8e9), ("8 g", 8e9), (".5GiB", 2**29), ("2e9", 2e9), ("100 B", 100), (np.int64(7), 7)],
)
def test_byte_sizes_are_parsed(size, expected):
    assert memory.parse_bytes(size) == expected


@pytest.mark.parametrize("size", ["", "much", "-1GB", "1,5GB", "8 GBs", 0, -5, np.nan, True, [1]])
def test_invalid_byte_sizes_are_rejected(size):
    with pytest.raises(InputError, match="memory must be"):
        gpu_pe.embed(make_cityblock(5), memory=size)


def test_a_cgroup_limit_is_applied(tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for directory in tmp_path, tmp_path / "memory":
        (directory / "memory.stat").write_text(
            "anon 900\ntotal_rss 900\nshmem 100\ntotal_shmem 100\nfile 7000\n"
        )
        for name in "memory.max", "memory.limit_in_bytes":
            (directory / name).write_text("9000\n")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    assert memory.get_available_host_bytes() == 8000


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "cityblock", "squared": True},
        {"metric": "cityblock", "similarities": True},
        {"metric_params": {"window": 1}},
    ],
)
def test_conflicting_options(options):
    with pytest.raises(InputError, match="metric"):
        Input(make_cityblock(5), **options)


def test_a_dry_run_reads_and_writes_nothing(tmp_path, capsys):
    path, out = tmp_path / "d.npy", tmp_path / "out"
    np.lib.format.open_memmap(path, "w+", np.float32, (30_000, 30_000))[0, 1] = np.nan  # sparse
    command = ["embed", str(path), "-o", str(out), "--backend", "cpu", "--dry-run"]
    assert main([*command, "--memory", "2GB"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("cpu", "3.6 GB", "streamed", "Lanczos", "rows", "2 GB"))
    assert main([*command, "--landmarks", "100", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["residency"] == "on demand"
    assert main([*command, "-k", "all", "--memory", "2GB"]) == 1
    assert "needs 36 GB" in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.parametrize(
    "command",
    [
        "embed -o out --metadata groups.tsv",
        "diagnose",
        "affine -o out --metadata groups.tsv",
        "groups -o out --metadata groups.tsv",
        "classify -o out --metadata groups.tsv",
        "cluster -o out -k 2",
    ],
)
def test_every_command_has_a_dry_run(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    np.save("d.npy", np.full((20, 20), np.nan))  # any work would refuse it
    (tmp_path / "groups.tsv").write_text(
        "id\tg\n" + "".join(f"{i}\t{'ab'[i % 2]}\n" for i in range(20))
    )
    assert main([*command.split(), "d.npy", "--dry-run"]) == 0
    assert "Residency" in capsys.readouterr().out
    assert len(list(tmp_path.iterdir())) == 2


def test_a_dry_run_does_not_embed_a_stack(tmp_path, capsys):
    np.save(tmp_path / "stack.npy", np.zeros((2, 3, 3)))
    assert main(["embed", str(tmp_path / "stack.npy"), "-o", str(tmp_path / "o"), "--dry-run"]) == 1
    assert "holds a stack" in capsys.readouterr().err
    assert not (tmp_path / "o").exists()
