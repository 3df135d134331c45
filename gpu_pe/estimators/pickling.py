"""The pickled form of an estimator: plain values and a format version, with no internal class."""

from dataclasses import asdict
from io import BytesIO
from typing import Any

from scipy.sparse import csr_array, issparse
from sklearn.base import BaseEstimator

from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.errors import InputError
from gpu_pe.estimators.rule import Rule
from gpu_pe.geometry.embedding import Embedding
from gpu_pe.geometry.serialization import load
from gpu_pe.geometry.signature import Signature
from gpu_pe.metrics import resolve_metric
from gpu_pe.metrics.geodesic import restore_objects
from gpu_pe.sources.reference import Reference

FORMAT_VERSION = 1
_REFERENCE_FIELDS = "n", "ids", "squared", "positions", "total", "all_ids"


class PicklableEstimator(BaseEstimator):
    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"format_version": FORMAT_VERSION}
        return state | {key: pack(state[key]) for key, pack, _ in _CODECS if key in state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ |= state
        version = self.__dict__.pop("format_version", None)
        if version is None:  # release 0.1.0 pickled the instances themselves
            return
        if version > FORMAT_VERSION:
            raise InputError(
                f"the pickled {type(self).__name__} has format version {version}, and this gpu-pe "
                f"reads version {FORMAT_VERSION}; upgrade gpu-pe"
            )
        self.__dict__ |= {key: unpack(state[key]) for key, _, unpack in _CODECS if key in state}


def _pack_rule(rule: Rule) -> dict[str, Any]:
    reference, weights = rule.reference, rule.weights
    if issparse(weights):
        weights = (weights.data, weights.indices, weights.indptr), weights.shape
    fields = {name: getattr(reference, name) for name in _REFERENCE_FIELDS}
    if reference.objects is not None:
        metric = reference.get_metric()
        fields["metric"] = metric.source, metric.params
        fields["objects"] = reference.objects.to_arrays()
    return vars(rule) | {"reference": fields, "weights": weights, "scaling": asdict(rule.scaling)}


def _unpack_rule(state: dict[str, Any]) -> Rule:
    fields, weights = dict(state["reference"]), state["weights"]
    if "objects" in fields:
        fields["metric"] = resolve_metric(*fields["metric"])
        fields["objects"] = restore_objects(fields["objects"])
    weights = csr_array(*weights) if isinstance(weights, tuple) else weights
    reference, scaling = Reference(**fields), DistanceScaling(**state["scaling"])
    return Rule(reference, weights, state["offsets"], scaling, state["factor"], state["signed"])


def _pack_embedding(embedding: Embedding) -> tuple[bytes, dict[str, Any]]:
    """Its model file, and the keywords with which ``load`` restores a user's metric."""
    metric: Any = embedding.projector.reference.metric
    is_function = metric is not None and not metric.builtin
    keywords = {"metric": metric.source, "metric_params": metric.params} if is_function else {}
    embedding.save(file := BytesIO())
    return file.getvalue(), keywords


def _unpack_embedding(state: tuple[bytes, dict[str, Any]]) -> Embedding:
    contents, keywords = state
    return load(BytesIO(contents), **keywords)


# An attribute, the function that converts it to plain values, and the inverse.
_CODECS: list[tuple[str, Any, Any]] = [
    ("rule_", _pack_rule, _unpack_rule),
    ("embedding_", _pack_embedding, _unpack_embedding),
    ("signature_", asdict, lambda fields: Signature(**fields)),
]
