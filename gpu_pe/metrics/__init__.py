"""Distance metrics on raw objects. The formulas are here, and the kernels are in the backends."""

import re
from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any

from gpu_pe.errors import InputError
from gpu_pe.metrics import compositions, tables, unifrac
from gpu_pe.metrics.alignment import GlobalAlignment, LocalAlignment
from gpu_pe.metrics.base import Metric
from gpu_pe.metrics.dtw import Dtw
from gpu_pe.metrics.function import Function
from gpu_pe.metrics.geodesic import Geodesic
from gpu_pe.metrics.levenshtein import Levenshtein
from gpu_pe.metrics.objects import Objects
from gpu_pe.metrics.snp import Snp
from gpu_pe.metrics.transforms import Rarefaction, rarefy_counts
from gpu_pe.metrics.tree import Tree

__all__ = ["METRICS", "Metric", "Objects", "Rarefaction", "Tree", "rarefy_counts", "resolve_metric"]

METRICS: dict[str, type[Metric]] = {
    metric.name: metric
    for metric in (
        compositions.Aitchison,
        tables.BrayCurtis,
        tables.Canberra,
        tables.Chebyshev,
        tables.CityBlock,
        tables.Correlation,
        tables.Cosine,
        tables.Euclidean,
        tables.Hamming,
        compositions.Hellinger,
        tables.Jaccard,
        tables.JensenShannon,
        unifrac.UnweightedUniFrac,
        unifrac.WeightedUniFrac,
        unifrac.WeightedNormalizedUniFrac,
        Snp,
        Dtw,
        Levenshtein,
        GlobalAlignment,
        LocalAlignment,
        Geodesic,
    )
}
_ALIASES = {name.replace("_", ""): name for name in METRICS} | {
    "manhattan": "cityblock",
    "bray": "braycurtis",
}


def resolve_metric(
    metric: str | Callable[..., float] | Metric, params: Mapping[str, Any] | None = None
) -> Metric:
    """The metric of this name, or the one that calls this function, with its parameters.

    Examples
    --------
    >>> resolve_metric("Bray-Curtis").name, resolve_metric("dtw", {"window": 5}).params
    ('braycurtis', {'window': 5})
    """
    params = dict(params or {})
    if isinstance(metric, Metric):
        return resolve_metric(metric.source, metric.params | params) if params else metric
    if callable(metric):
        return Function(metric, params)
    name = _ALIASES.get(re.sub(r"[-_ ]", "", str(metric).lower()))
    if name is None:
        raise InputError(f"unknown metric {metric!r}; choose from {', '.join(METRICS)}")
    accepted = list(signature(METRICS[name]).parameters) if params else []
    if unknown := [key for key in params if key not in accepted]:
        raise InputError(
            f"the metric {name} has no parameter {unknown[0]!r}; "
            f"it takes {', '.join(accepted) or 'none'}"
        )
    return METRICS[name](**params)
