"""Reads a model file: one ``.npz`` with a format version and no pickle. See docs/models.md."""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gpu_pe.atomic import PathLike
from gpu_pe.errors import InputError
from gpu_pe.geometry.corrections import Correction, check_correction
from gpu_pe.geometry.embedding import (
    FORMAT_VERSION,
    HEADER_FIELDS,
    OBJECTS_PREFIX,
    Embedding,
    Landmarks,
)
from gpu_pe.geometry.projection import Projector
from gpu_pe.geometry.signature import Signature
from gpu_pe.metrics import Metric, resolve_metric
from gpu_pe.metrics.geodesic import restore_objects
from gpu_pe.sources.reference import Reference

# Each array's shape: n objects, k axes, r reference objects (all n, or the landmarks).
_SHAPES = {
    "coordinates": "nk",
    "eigenvalues": "k",
    "residuals": "n",
    "vectors": "kr",
    "vector_eigenvalues": "k",
    "weights": "r",
    "diagonal": "r",
    "self_similarities": "r",
    "landmarks": "r",
    "origin": "k",
    "turn": "kk",
}
_CORRUPTION_ERRORS = (
    *(LookupError, TypeError, ValueError, AttributeError, EOFError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error, OSError),
)


def resolve_model_path(path: PathLike) -> Path:
    """The path itself, or the model in a directory of results."""
    path = Path(path)
    return path / "model.npz" if path.is_dir() else path


def load(
    path: PathLike | BinaryIO, *, metric: Any = None, metric_params: Mapping[str, Any] | None = None
) -> Embedding:
    """Read what `Embedding.save` wrote, or the directory that ``gpu-pe embed`` wrote.

    ``path`` may be an open binary file. The arrays are NumPy arrays, wherever they were made.

    A file holds no code. If the embedding used a function of your own as its ``metric``, give it
    again in order to project raw objects.
    """
    function = None if metric is None else resolve_metric(metric, metric_params)
    opened: Any = nullcontext(path)
    if isinstance(path, str | os.PathLike):
        opened = (path := resolve_model_path(path)).open("rb")
    with opened as file:
        try:
            with zipfile.ZipFile(file) as archive:
                version = int(_read_array(archive, "format_version"))
                is_supported = 1 <= version <= FORMAT_VERSION
                embedding = _read_model(archive, function) if is_supported else None
        except _CORRUPTION_ERRORS as error:
            raise InputError(f"{path} is damaged, or is not a gpu-pe model ({error})") from None
    if embedding is None:
        raise InputError(
            f"{path} has format version {version}, and this gpu-pe reads up to version "
            f"{FORMAT_VERSION}; upgrade gpu-pe"
        )
    if function is not None and embedding.projector.reference.metric is not function:
        raise InputError(f"{path} was not made with a function as its metric; give no metric")
    return embedding


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Faster than ``numpy.load``, which opens each member twice."""
    with archive.open(f"{name}.npy") as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def _read_model(archive: zipfile.ZipFile, function: Metric | None) -> Embedding:
    header = json.loads(_read_array(archive, "header").tobytes())
    if missing := [name for name in header["arrays"] if f"{name}.npy" not in archive.namelist()]:
        raise ValueError(f"it lacks {', '.join(sorted(missing))}")
    arrays = {name: _read_array(archive, name) for name in header["arrays"]}
    n, r = len(arrays["coordinates"]), len(arrays["weights"])
    sizes = {"n": n, "k": len(arrays["eigenvalues"]), "r": r}
    for name in _SHAPES.keys() & arrays.keys():
        if arrays[name].shape != tuple(sizes[letter] for letter in _SHAPES[name]):
            raise ValueError(f"{name} has the shape {arrays[name].shape}")
        if not np.isfinite(arrays[name]).all():
            raise ValueError(f"{name} is not finite")
    ids = None if header["ids"] is None else tuple(header["ids"])
    if ids is not None and len(ids) != n:
        raise ValueError(f"{len(ids)} IDs for {n} objects")

    landmarks = header["landmarks"] and Landmarks(arrays["landmarks"], **header["landmarks"])
    metric, objects = header["metric"], None
    if metric is not None:
        params = header["metric_params"]
        metric = (function or metric) if params is None else resolve_metric(metric, params)
        names = [name for name in arrays if name.startswith(OBJECTS_PREFIX)]
        objects = restore_objects({key.removeprefix(OBJECTS_PREFIX): arrays[key] for key in names})
    if (objects is not None and len(objects) != r) or not (landmarks or r == n):
        raise ValueError("its arrays have inconsistent lengths")
    self_similarities = arrays.get("self_similarities")
    reference = Reference(
        r,
        ids,
        header["squared"],
        self_similarities,
        metric,
        objects,
        from_identities=header.get("from_identities", False),
    )
    correction = header["correction"] and Correction(**header["correction"])
    check_correction(correction.name if correction else None)
    projector = Projector(
        reference.as_landmarks(landmarks.indices, n) if landmarks else reference,
        arrays["vectors"],
        arrays["vector_eigenvalues"],
        arrays["weights"],
        arrays["diagonal"],
        header["largest"],
        header["mean"],
        correction,
        arrays["origin"] if landmarks else None,
        arrays["turn"] if landmarks else None,
    )
    return Embedding(
        coordinates=arrays["coordinates"],
        eigenvalues=arrays["eigenvalues"],
        signature=Signature(**header["signature"]),
        residuals=arrays["residuals"],
        ids=ids,
        projector=projector,
        landmarks=landmarks,
        positive_sum=header.get("positive_sum"),
        **{name: header[name] for name in HEADER_FIELDS},
    )
