"""Prove the CUDA backend on a GPU: ``python -m bench.check_gpu OUTPUT_DIRECTORY [PART ...]``.

It runs from a checkout, with the libraries that are present, and installs nothing. Every step is a
process with a timeout, which writes its log as it runs; a step that fails does not stop the others.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PYTEST = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "-rfEs"

# Libraries probe for optional entry points, and memcheck would count each failed call as an error.
SANITIZER = "compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"


class Step(NamedTuple):
    name: str
    command: tuple[str, ...]
    timeout_seconds: int
    environment: dict[str, str]


def list_steps(output_directory):
    """Each part's steps. The timeouts of the sequential stages add up to less than 8 minutes."""
    worker_count = str(min(12, os.cpu_count()))
    tests = *PYTEST, "tests", "-m", "cuda", "-n", worker_count, "--timeout", "100"
    launches = sys.executable, "-m", "bench.launch_kernels"
    benchmarks = *PYTEST, "bench/test_gpu.py", "--benchmark-quiet", "--timeout", "60"
    return {
        "tests": [Step("tests", tests, 170, {"OMP_NUM_THREADS": "2"})],
        "sanitizer": [
            Step(
                tool,
                (*SANITIZER, "--tool", tool, *launches),
                170,
                {},
            )
            for tool in ("memcheck", "racecheck")
        ],
        "benchmarks": [
            Step(
                "benchmarks", benchmarks, 130, {"BENCH_TABLE": f"{output_directory}/benchmarks.md"}
            ),
            Step("profile", benchmarks, 50, {"BENCH_PROFILE": f"{output_directory}/profile.md"}),
        ],
        "crossover": [Step("crossover", (sys.executable, "-m", "bench.crossover"), 60, {})],
    }


def run_step(step, output_directory, environment):
    """Run a step, and record its result in summary.txt. Returns whether it did not fail."""
    start = time.perf_counter()
    if not shutil.which(step.command[0]):
        status = f"skipped: {step.command[0]} is not on the PATH"
    else:
        with (output_directory / f"{step.name}.log").open("w") as log:
            options = {
                "cwd": ROOT,
                "env": environment | step.environment,
                "start_new_session": True,
            }
            process = subprocess.Popen(step.command, stdout=log, stderr=log, **options)
            try:
                exit_code = process.wait(step.timeout_seconds * int(environment["TIMEOUT_FACTOR"]))
                status = f"FAILED with exit code {exit_code}" if exit_code else "passed"
            except subprocess.TimeoutExpired:
                status = "FAILED: timeout"
                os.killpg(process.pid, signal.SIGINT)  # pytest then prints its tracebacks
                with suppress(subprocess.TimeoutExpired):
                    process.wait(4)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    line = f"{step.name}: {status} ({time.perf_counter() - start:.0f} s)"
    with (output_directory / "summary.txt").open("a") as summary:
        print(line, file=summary)
    print(line, flush=True)
    return "FAILED" not in status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=lambda text: Path(text).resolve())
    parser.add_argument(
        "parts", nargs="*", help="tests, sanitizer, benchmarks, crossover (default: all)"
    )
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, for an emulator")
    args = parser.parse_args()
    steps = list_steps(args.output_directory)
    if unknown := set(args.parts) - steps.keys():
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    args.output_directory.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "BENCH_TINY": "1" * args.tiny,
        "TIMEOUT_FACTOR": "8" if args.tiny else "1",
    }
    if args.tiny:  # an emulator has no sanitizer, but checks memory accesses and races itself
        steps["sanitizer"] = [
            Step("launches", (sys.executable, "-m", "bench.launch_kernels"), 170, {})
        ]

    def select_steps(*parts):
        return [step for part in parts if part in (args.parts or steps) for step in steps[part]]

    def run_selected(step):
        return run_step(step, args.output_directory, environment)

    # Without a usable GPU every CUDA test would skip, and so pass.
    probe = "import gpu_pe.cli.main; gpu_pe.cli.main.main(['info']);"
    probe += "gpu_pe.embed([[0]], backend='cuda')"
    if not run_selected(Step("device", (sys.executable, "-c", probe), 50, {})):
        return 1
    with ThreadPoolExecutor() as pool:  # these are not timed, so they share the GPU
        results = list(pool.map(run_selected, select_steps("tests", "sanitizer")))
    results += map(run_selected, select_steps("benchmarks", "crossover"))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
