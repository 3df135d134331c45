"""A user's own ``f(a, b)`` as a metric."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from gpu_pe.arrays import Array, to_host
from gpu_pe.errors import InputError
from gpu_pe.metrics.base import Encoding, Metric, PairKernels, TileFunction
from gpu_pe.metrics.objects import Objects
from gpu_pe.metrics.packing import as_series, check_values

_SYMMETRY_SAMPLE_SIZE = 16  # objects whose pairs are computed in both orders
_SYMMETRY_TOLERANCE = 2e-3  # above the root of float32's epsilon
_INTERPRETED_SECONDS = 1e-4  # a pessimistic time for one call, which keeps tiles short


class CompilationError(InputError):
    """Numba cannot compile a user's function."""


class Function(Metric):
    """Calls ``f(a, b, scratch, *params)``, where ``scratch`` and the parameters are optional."""

    builtin = False
    undefined_reason = "the function gave a negative, infinite or NaN value"
    cell_seconds = 2e-9
    arguments: tuple[Any, ...]
    is_compilable = True
    """False unless it is a plain function with numeric parameters, or once Numba has failed."""

    def __init__(self, function: Callable[..., float], params: dict[str, Any]) -> None:
        self.function: Any = getattr(function, "py_func", function)
        self.name = getattr(self.function, "__name__", type(function).__name__)
        self._params, self.has_scratch, self.arguments = params, False, ()
        self.is_compilable = inspect.isfunction(self.function)
        if not self.is_compilable:
            return
        signature = inspect.signature(self.function, follow_wrapped=False)
        self.has_scratch = list(signature.parameters)[2:3] == ["scratch"]
        placeholders = [None] * (2 + self.has_scratch)
        try:
            bound = signature.bind(*placeholders, **params)
        except TypeError as error:
            raise InputError(
                f"the metric {self.name} cannot be called as f(a, b): {error}"
            ) from None
        bound.apply_defaults()
        self.arguments = tuple(bound.arguments.values())[len(placeholders) :]
        self.is_compilable = all(isinstance(value, Real) for value in self.arguments)

    @property
    def params(self) -> dict[str, Any]:
        return self._params

    @property
    def source(self) -> Any:
        return self.function

    def estimate_pair_seconds(self, x: Objects, y: Objects) -> float:
        return super().estimate_pair_seconds(x, y) + _INTERPRETED_SECONDS * (not self.is_compilable)

    def estimate_cpu_seconds(self, x: Objects, y: Objects | None = None) -> float:
        """0, so that "auto" selects the CPU: the function may not compile for the GPU."""
        return 0.0

    def align_features(self, x: Objects, y: Objects) -> tuple[Objects, Objects]:
        """Series of equal length are packed as a table, so convert them back."""
        if x.kind != y.kind:
            x = as_series(x)
            y = y.get_cached("series", lambda: as_series(y)) if y.kind == "table" else y
        return super().align_features(x, y)

    def get_scratch_size(self, x: Objects, y: Objects) -> int:
        return 4 * (max(x.longest, y.longest) + 1) if self.has_scratch else 0

    def call_interpreted(self, *arguments: np.ndarray) -> float:
        """One pair, and its scratch array if the function takes one."""
        value = self.function(*arguments, **self._params)
        if not isinstance(value, Real | np.bool_) and getattr(value, "shape", None) != ():
            raise InputError(f"the metric {self.name} must return one number, not {value!r:.40}")
        return float(value)

    def _validate_objects(self, objects: Objects) -> Objects:
        if objects.kind != "strings":
            check_values(objects)
        return objects

    def build_tile_function(self, kernels: PairKernels) -> TileFunction:
        encoding = Encoding(np.result_type(kernels.x.values.dtype, kernels.y.values.dtype))
        if kernels.is_symmetric:
            ordered_kernels = replace(kernels, is_symmetric=False)
            self._check_symmetry(ordered_kernels.build_user_function(self, encoding), kernels.x)
        apply_function, xp = kernels.build_user_function(self, encoding), kernels.xp

        def compute_tile(rows: slice, columns: slice) -> Array:
            tile = apply_function(rows, columns)
            rounding = 64 * np.finfo(kernels.x.dtype).eps * xp.where(tile > 0, tile, 0).max()
            return xp.where(tile < -rounding, np.nan, xp.maximum(tile, 0))

        return compute_tile

    def _check_symmetry(self, compute_tile: TileFunction, objects: Objects) -> None:
        """Mirroring one triangle would hide an asymmetric function."""
        rows = slice(0, min(len(objects), _SYMMETRY_SAMPLE_SIZE))
        sample = to_host(compute_tile(rows, rows))
        tolerance = _SYMMETRY_TOLERANCE * abs(sample[np.isfinite(sample)]).max(initial=0)
        for i in np.flatnonzero(abs(sample.diagonal()) > tolerance)[:1] if len(sample) > 1 else ():
            raise InputError(
                f"the metric {self.name} must give 0 for an object and itself, but gives "
                f"{sample[i, i]:g} for {objects.format_name(i)}"
            )
        for i, j in np.argwhere(abs(sample - sample.T) > tolerance)[:1]:
            raise InputError(
                f"the metric {self.name} must be symmetric, but gives {sample[i, j]:g} for "
                f"{objects.format_name(i)} and {objects.format_name(j)}, "
                f"and {sample[j, i]:g} in reverse"
            )

    @contextmanager
    def translate_errors(self, target: str, remediation_hint: str) -> Iterator[None]:
        """Convert Numba's compilation errors to a one-line ``CompilationError``."""
        if not self.is_compilable:
            raise CompilationError(
                f"Numba cannot compile the metric {self.name}; use the backend 'cpu' to run it "
                "uncompiled"
            )
        try:
            yield
        except IndexError as error:
            raise InputError(f"the metric {self.name} read outside an object: {error}") from error
        except Exception as error:
            module = type(error).__module__
            if not module.startswith("numba") or "cudadrv.driver" in module:
                raise
            text = re.sub(r"\x1b\[[\d;]*m|Failed in \w+ mode pipeline.*", "", str(error))
            cause = " ".join(text.strip().partition("\n\n")[0].split())
            line = re.search(r'File "(.+)", line (\d+)', text)
            if line and Path(line[1]).stem.startswith("pairwise"):  # in the calling kernel
                raise CompilationError(f"the metric {self.name} must return one number") from error
            raise CompilationError(
                f"Numba cannot compile the metric {self.name} for the {target}: {cause:.300}"
                + (f" ({line[1]}, line {line[2]})" if line else "")
                + f"; {remediation_hint}"
            ) from error
