"""The page's sections for permutation tests."""

import math
from functools import partial
from typing import Any

from gpu_pe.analysis.dbrda import Dbrda
from gpu_pe.analysis.diagnosis.result import format_number
from gpu_pe.analysis.groups import GroupTest, PairTest
from gpu_pe.analysis.models import ModelTest
from gpu_pe.analysis.permdisp import Permdisp
from gpu_pe.report.colors import get_series_name
from gpu_pe.report.markup import render_figure, render_section, render_table
from gpu_pe.report.plots import plot_dispersions

_HEADER = "df", "Sum of squares", "R²", "F", "p"


def render_test(test: GroupTest | ModelTest, groups: Any) -> str:
    """``groups`` has each object's label, for the box plot of a PERMDISP."""
    scheme = f"Permutations: {test.permutations:,}, {test.permutation_scheme}."
    if isinstance(test, ModelTest):
        return _render_model(test, scheme)
    between, within = test.degrees_of_freedom
    source = get_series_name(groups) or "Groups"
    rows = [
        _format_row(source, between, test.between, test.r_squared, test.statistic, test.p_value),
        _format_row("Residual", within, test.within, 1 - test.r_squared, math.nan, math.nan),
    ]
    overall = render_table(("Source", *_HEADER), rows)
    rows = [_format_pair_row(pair) for pair in test.pairwise]
    pairs = render_table(("Pair", "n", "R²", "F", "p", "Holm's p"), rows)
    if not isinstance(test, Permdisp):
        text = f"Do the groups differ in location? {scheme}"
        return render_section("PERMANOVA", text, overall, pairs)
    rows = list(map(_format_row, test.groups, test.sizes, test.dispersions))
    table = render_table(("Group", "n", f"Mean distance to the {test.center}"), rows)
    children = [overall + table + pairs]
    if groups is not None:
        caption = f"Each object's distance to its group's {test.center}, on all axes."
        children.append(render_figure(partial(plot_dispersions, test, groups), caption))
    text = f"Do the groups differ in dispersion? {scheme}"
    if test.n_negative:
        text += f" Negative squared distances, which count as 0: {test.n_negative:,}."
    return render_section("PERMDISP", text, *children)


def _render_model(test: ModelTest, scheme: str) -> str:
    order = "those before it" if test.by == "terms" else "all others"
    numbers = test.r_squared, test.adjusted_r_squared, test.statistic, test.p_value
    cells = zip(("R²", "adjusted R²", "F", "p"), _format_row("", *numbers)[1:], strict=True)
    model = ", ".join(f"{symbol} = {cell}" for symbol, cell in cells if cell)
    text = f"Each term is tested after {order}. {scheme} The whole model: {model}."
    tables = [_render_frame("Term", test.table)]
    if isinstance(test, Dbrda):
        tables.append(_render_frame("Inertia", test.inertia))
    return render_section("dbRDA" if isinstance(test, Dbrda) else "PERMANOVA", text, *tables)


def _render_frame(index_name: str, frame: Any) -> str:
    rows = [_format_row(*row) for row in frame.itertuples()]
    return render_table((index_name, *_HEADER[: frame.shape[1]]), rows)


def _format_pair_row(pair: PairTest) -> list[str]:
    numbers = pair.n, pair.r_squared, pair.statistic, pair.p_value, pair.adjusted_p_value
    return _format_row(" and ".join(map(str, pair.groups)), *numbers)


def _format_row(name: Any, *numbers: float) -> list[str]:
    return [str(name), *("" if math.isnan(x) else format_number(x, 4) for x in numbers)]
