"""The result of ``diagnose``, and its text for a terminal and for the report."""

import math
from dataclasses import dataclass, field
from textwrap import TextWrapper

import numpy as np

from gpu_pe.analysis.diagnosis.axioms import TriangleViolations
from gpu_pe.errors import InputError
from gpu_pe.geometry.signature import Signature

_MAX_LISTED = 4  # groups of duplicates, and objects in each
# A tolerance below this fraction of the spectrum is full precision, as R's 15 digits are.
_FULL_PRECISION = 1e-11
_WRAPPER = TextWrapper(80, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
LOSS_HEADER = "Axes", "Lost", "Lost by PCoA"


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """The geometry of a distance matrix. ``str`` gives a text summary.

    Attributes
    ----------
    n, examined : int
        The number of objects, and the number diagnosed, which is smaller with ``sample``.
    triangles : TriangleViolations
    is_proto_euclidean : bool or None
        Whether points of a Euclidean space have these distances, up to rounding. None if the
        examined part is Euclidean, but is not the full matrix or the full spectrum.
    signature : Signature
    within_rounding : int
        Axes that ``embed`` would return, but that the rounding of the input can explain.
    negative_fraction : (float, float)
        Bounds on the negative eigenvalues' fraction of the sum of all magnitudes. They are equal
        if every eigenvalue was computed, and zero when the distances are proto-Euclidean.
    duplicates : list of arrays
        The indices in each group of objects that zero distances join, largest group first.
    eigenvalues : float64 array
        Those computed beyond the signature's tolerance, by decreasing magnitude.
    losses : float64 array
        ``losses[k - 1]`` is the ``relative_error`` of an embedding with k axes.
    positive_losses : float64 array
        The same with ``select="positive"``, which is classical PCoA.
    rounding : float
        The step to which the input values are assumed to be rounded, or 0.
    ids : tuple of str or None
    backend : "cpu" or "cuda"
    """

    n: int
    examined: int
    triangles: TriangleViolations
    is_proto_euclidean: bool | None
    signature: Signature
    within_rounding: int
    negative_fraction: tuple[float, float]
    duplicates: list[np.ndarray] = field(repr=False)
    eigenvalues: np.ndarray = field(repr=False)
    losses: np.ndarray = field(repr=False)
    positive_losses: np.ndarray = field(repr=False)
    rounding: float
    ids: tuple[str, ...] | None = field(repr=False)
    backend: str

    @property
    def is_metric(self) -> bool | None:
        """Whether every triple obeys the triangle inequality. None if a sample of them does."""
        return False if self.triangles.violations else self.triangles.objects == self.n or None

    def axes_for(self, loss: float) -> int | None:
        """The fewest axes that lose at most ``loss``. None if the computed axes lose more."""
        if not 0 <= loss <= 1:
            raise InputError(f"loss must be a fraction from 0 to 1, such as 0.05, not {loss!r}")
        sufficient = np.flatnonzero(self.losses <= loss)
        return int(sufficient[0]) + 1 if len(sufficient) else None

    def __str__(self) -> str:
        findings = ["{}: {}. {}".format(*finding) for finding in list_findings(self)]
        text = "\n\n".join(map(_WRAPPER.fill, [describe_scope(self), *findings]))
        table = [LOSS_HEADER, *rows] if (rows := format_loss_rows(self)) else []
        lines = [f"  {k:>6}{loss:>10}{pcoa_loss:>15}" for k, loss, pcoa_loss in table]
        return "\n".join([text, "", *lines]).rstrip()


def describe_scope(diagnosis: Diagnosis) -> str:
    """Which objects were examined, and the rounding step of the input."""
    text = f"{format_count(diagnosis.n, 'object')}."
    if diagnosis.examined < diagnosis.n:
        text = (
            f"A random sample of {diagnosis.examined:,} of the {diagnosis.n:,} objects. The "
            "figures are the sample's; a violation, a negative axis or a duplicate in it is also "
            "in the full matrix."
        )
    magnitude_sum = abs(diagnosis.eigenvalues).sum()
    if diagnosis.rounding and diagnosis.signature.tolerance > _FULL_PRECISION * magnitude_sum:
        text += (
            f" The values are rounded to {diagnosis.rounding:.3g}; what that can explain is not "
            "counted as geometry."
        )
    return text


def list_findings(diagnosis: Diagnosis) -> list[tuple[str, str, str]]:
    """Each question, with its answer and the reason."""
    scope = " in the sample" * (diagnosis.examined < diagnosis.n)
    findings = (
        ("Metric", _describe_metric(diagnosis), ""),
        ("Proto-Euclidean", _describe_euclidean(diagnosis), ""),
        ("Signature", _describe_signature(diagnosis), scope),
        ("Negative fraction", _describe_negative_fraction(diagnosis), scope),
        ("Duplicates", _describe_duplicates(diagnosis), scope),
        ("Axes needed", _describe_axes(diagnosis), scope),
    )
    return [(question, answer + suffix, reason) for question, (answer, reason), suffix in findings]


def format_loss_rows(diagnosis: Diagnosis) -> list[tuple[str, str, str]]:
    """The losses at round numbers of axes. PCoA's is constant past its last positive axis."""
    count, positive = len(diagnosis.losses), diagnosis.positive_losses
    axis_counts = [k for k in (1, 2, 3, 5, 10, 20, 50, 100, 200, 500, 1000) if k < count]
    rows = []
    for k in [*axis_counts, count] if count else []:
        is_known = k <= len(positive) or diagnosis.signature.exact
        pcoa_loss = format_percent(positive[:k][-1]) if is_known and len(positive) else "unknown"
        rows.append((f"{k:,}", format_percent(diagnosis.losses[k - 1]), pcoa_loss))
    return rows


def _format_object(diagnosis: Diagnosis, index: int) -> str:
    if not diagnosis.ids:
        return f"object {index}"
    name = diagnosis.ids[index]
    return f"'{name}'" if name.isprintable() else repr(name)


def _describe_metric(diagnosis: Diagnosis) -> tuple[str, str]:
    triangles, worst = diagnosis.triangles, diagnosis.triangles.worst
    triples = format_count(triangles.triples, "triple")
    if triangles.objects < diagnosis.n:
        triples += f" among {triangles.objects:,} random objects"
    if worst is None:
        reason = f"The triangle inequality holds in all {triples}."
        if diagnosis.is_metric is None:
            return "no violation found", f"{reason} Others were not checked."
        return "yes", reason if triangles.triples > 1 else "The triangle inequality holds."
    first, via, last = (_format_object(diagnosis, index) for index in worst[:3])
    # Enough digits to show that the sum is smaller.
    digits = max(6, 3 + math.ceil(math.log10(worst.direct / worst.excess)))
    direct, first_leg, last_leg = (format_number(side, digits) for side in worst[3:])
    return "no", (
        f"The triangle inequality is violated in {triangles.violations:,} of {triples} "
        f"({format_percent(triangles.fraction)}). The largest violation: {first} to {last} is "
        f"{direct}, but the path through {via} is only {first_leg} + {last_leg}, which is "
        f"{format_percent(worst.excess / worst.direct)} less."
    )


def _describe_euclidean(diagnosis: Diagnosis) -> tuple[str, str]:
    if diagnosis.is_proto_euclidean is False:
        reason = (
            "No points of a Euclidean space have these distances. They need negative axes, which "
            "subtract from squared distances, and which classical PCoA drops."
        )
        if not diagnosis.signature.negative:
            is_violated = diagnosis.is_metric is False
            evidence = "a triangle violation is" if is_violated else "together they are"
            reason += f" None found exceeds the tolerance, but {evidence} beyond rounding."
        return "no", reason
    if diagnosis.is_proto_euclidean is None:
        reason = "Not every eigenvalue was computed, so negative ones may remain."
        return "no negative axis found", reason
    return "yes", (
        "Within the tolerance, these are the distances between points of a Euclidean space of "
        f"{format_count(diagnosis.signature.positive, 'dimension')}."
    )


def _describe_signature(diagnosis: Diagnosis) -> tuple[str, str]:
    reason = (
        "This counts the axes by the sign of their eigenvalues. Those within "
        f"{diagnosis.signature.tolerance:.3g} of zero, the tolerance, count as zero."
    )
    if diagnosis.within_rounding:
        rounded_count = format_count(diagnosis.within_rounding, "is", "are")
        reason += f" Of those computed, {rounded_count} within the rounding of the input."
    if not diagnosis.signature.exact:
        reason += " Only part of the spectrum was computed."
    return str(diagnosis.signature), reason


def _describe_negative_fraction(diagnosis: Diagnosis) -> tuple[str, str]:
    low, high = map(format_percent, diagnosis.negative_fraction)
    reason = "This is the negative eigenvalues' fraction of the sum of all magnitudes."
    if len(negative := diagnosis.eigenvalues[diagnosis.eigenvalues < 0]):
        rank = int(np.argmax(diagnosis.eigenvalues < 0)) + 1
        ratio = format_percent(-negative[0] / diagnosis.eigenvalues.max())
        reason += f" The largest negative axis, axis {rank:,}, is {ratio} of the largest positive."
    return low if low == high else f"between {low} and {high}", reason


def _describe_duplicates(diagnosis: Diagnosis) -> tuple[str, str]:
    if not (groups := diagnosis.duplicates):
        return "none", "No two of these objects are at distance zero."
    listed = [
        ", ".join(_format_object(diagnosis, index) for index in group[:_MAX_LISTED])
        + (f" and {len(group) - _MAX_LISTED:,} more" if len(group) > _MAX_LISTED else "")
        for group in groups[:_MAX_LISTED]
    ]
    if len(groups) > _MAX_LISTED:
        listed.append(f"and {format_count(len(groups) - _MAX_LISTED, 'more group')}")
    reason = f"Zero distances join {'; '.join(listed)}."
    if diagnosis.is_metric is False:
        reason += " As this is not a metric, they may still differ in their other distances."
    return f"{sum(map(len, groups)):,} objects in {format_count(len(groups), 'group')}", reason


def _describe_axes(diagnosis: Diagnosis) -> tuple[str, str]:
    if not (count := len(diagnosis.losses)):
        return "none", "No axis exceeds the tolerance."
    coarse_count, fine_count = (
        f"{k:,}" if (k := diagnosis.axes_for(fraction)) else f"more than {count:,}"
        for fraction in (0.1, 0.01)
    )
    answer = f"{coarse_count} to lose at most 10%"
    if diagnosis.axes_for(0.1):
        answer += ", and also for 1%" if coarse_count == fine_count else f", {fine_count} for 1%"
    reason = (
        "The loss is the relative error of the objects' inner products, when the axes largest in "
        "magnitude are kept; it is not the unexplained variance. Classical PCoA keeps the largest "
        "positive axes instead."
    )
    if diagnosis.within_rounding and not diagnosis.axes_for(0.01):
        reason += f" Past axis {count:,}, each is within the rounding of the input."
    return answer, reason


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """
    >>> format_count(1, "axis", "axes"), format_count(1200, "object")
    ('1 axis', '1,200 objects')
    """
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_number(value: float, digits: int = 6) -> str:
    """
    >>> format_number(19538377.09), format_number(0.001234567)
    ('19,538,377', '0.00123457')
    """
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:,.{digits}g}"


def format_percent(fraction: float) -> str:
    """
    >>> format_percent(0.3141), format_percent(0.00052), format_percent(1e-9), format_percent(0)
    ('31.4%', '0.052%', '<0.001%', '0%')
    >>> format_percent(-0.0625)
    '-6.2%'
    """
    if fraction < 0:
        return f"-{format_percent(-fraction)}"
    if 0 < fraction < 1e-5:
        return "<0.001%"
    return f"{fraction:.1%}" if fraction >= 0.01 else f"{100 * fraction:.2g}%"
