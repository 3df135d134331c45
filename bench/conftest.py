"""Times each job beside its peers in the same run, and writes the tables of the manual."""

import os
import time
from pathlib import Path

import pytest

from bench.table import Topic
from bench.timing import (
    choose_round_count,
    measure_peak_bytes,
    measure_seconds,
    profile_kernels,
    run_synchronized,
    time_once,
    warm_up,
)
from tests.conftest import backend, pytest_runtest_setup  # noqa: F401

TABLE = Path(os.environ.get("BENCH_TABLE", ".benchmarks/table.md"))
# BENCH_PROFILE=FILE writes each GPU job's time by kernel there, and times nothing.
PROFILE = os.environ.get("BENCH_PROFILE")
TITLES = {
    "test_gpu": "On a GPU",
    "test_embed": "Embedding",
    "test_inputs": "Embedding other inputs",
    "test_commands": "Commands and new processes",
    "test_batch": "Many small matrices",
    "test_affine": "Affine combinations",
    "test_groups": "Groups",
    "test_designs": "Study designs",
    "test_neighbors": "Neighbours",
    "test_diagnosis": "Diagnosis",
    "test_metrics": "Metrics",
    "test_estimators": "Estimators",
    "test_reading": "Files",
    "test_formats": "Binary formats",
    "test_results": "Models, exports and plots",
    "test_scale": "Beyond memory",
    "test_growth": "Growth",
}
TOPICS = {}


def pytest_collection_modifyitems(items):
    order = {name: index for index, name in enumerate(TITLES)}
    items.sort(key=lambda item: order.get(item.path.stem, -1))


@pytest.fixture
def topic(request):
    title = TITLES[request.path.stem]
    yield TOPICS.setdefault(title, Topic(title))
    if not PROFILE:  # after every benchmark, so that a run that is stopped keeps its results
        TABLE.parent.mkdir(exist_ok=True)
        TABLE.write_text("\n\n".join(map(str, TOPICS.values())) + "\n", encoding="utf-8")


@pytest.fixture
def device(request):
    return "cuda" if request.node.get_closest_marker("cuda") else "cpu"


@pytest.fixture
def compare_peers(benchmark, topic, device):
    """``compare_peers("The job", ours, {"name": peer, ...}, target=2)`` returns our result.

    Where no target is set, we must be level. A miss does not fail the run: it is the machine's too.
    ``slow_peers`` take seconds, compile nothing and touch little new memory: each runs once.
    """

    def run(job, ours, peers, *, target=1, slow_peers=False):
        if PROFILE:
            with Path(PROFILE).open("a", encoding="utf-8") as file:
                print(f"### {job}\n\n{profile_kernels(ours)}\n", file=file)
            return ours()
        estimate, start = warm_up(ours), time.perf_counter()
        peak = measure_peak_bytes(ours, device)
        estimate = min(estimate, time.perf_counter() - start)  # the first run may have compiled
        result = benchmark.pedantic(run_synchronized, (ours,), rounds=choose_round_count(estimate))
        own = benchmark.stats.stats.median
        times = {
            name: (time_once if slow_peers else measure_seconds)(peer)
            for name, peer in peers.items()
        }
        benchmark.extra_info.update(job=job, peers=times, target=target, peak_bytes=peak)
        topic.add_comparison(job, device, own, times, target, peak)
        return result

    return run


@pytest.fixture
def add_note(topic, device):
    """Put a sentence under the table, for a figure that is not a ratio."""
    return lambda text: topic.notes.append(f"On the GPU: {text}" if device == "cuda" else text)


def pytest_terminal_summary(terminalreporter):
    if TOPICS and not PROFILE:
        terminalreporter.section(f"beside the fastest peer, also in {TABLE}")
        terminalreporter.line(TABLE.read_text(encoding="utf-8"))
