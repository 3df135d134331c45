"""HTML for the page's sections, tables and static figures. Every text argument is escaped."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import IO

import matplotlib.style
from matplotlib.figure import Figure

_STYLE = {
    "svg.fonttype": "none",  # the viewer sets the text, in any script that it has a font for
    "svg.hashsalt": "gpu_pe",  # the same file from the same input
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "font.size": 10.5,
    "axes.edgecolor": "#6b7280",
    "axes.formatter.limits": (-4, 5),
    "xtick.color": "#4b5563",
    "ytick.color": "#4b5563",
}


def render_section(heading: str, introduction: str, *children: str) -> str:
    """``children`` are HTML, and are laid out in up to two columns."""
    cells = "\n".join(f"<div>{child}</div>" for child in children)
    return (
        f"<section><h2>{escape(heading)}</h2>\n<p>{escape(introduction)}</p>\n"
        f'<div class="pair">\n{cells}\n</div></section>'
    )


def render_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def render_row(tag: str, cells: Iterable[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    lines = [render_row("th", header), *(render_row("td", row) for row in rows)]
    body = "\n".join(lines)
    return f"<table>\n{body}\n</table>" if rows else ""


def render_definitions(entries: Mapping[str, str]) -> str:
    items = (f"<dt>{escape(key)}</dt><dd>{escape(text)}</dd>" for key, text in entries.items())
    return "<dl>\n" + "\n".join(items) + "\n</dl>"


def render_figure(draw: Callable[..., object], caption: str) -> str:
    save_figure(draw, image := io.BytesIO(), "svg", (6, 3.6), dpi=180)
    source = f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
    caption = escape(caption)
    return (
        f'<figure><img alt="{caption}" src="{source}"><figcaption>{caption}</figcaption></figure>'
    )


def save_figure(
    draw: Callable[..., object],
    file: Path | IO[bytes],
    file_format: str,
    inches: tuple[float, float],
    dpi: int,
) -> None:
    """Save what ``draw(ax=...)`` draws as "svg" or "pdf", whatever the user's Matplotlib style."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        if file_format == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not supp")
        figure = Figure(inches, layout="constrained")
        draw(ax=(ax := figure.subplots()))
        figure.draw_without_rendering()
        ax.autoscale_view()  # equal scales widened the limits before the legend was laid out
        metadata = {"Date" if file_format == "svg" else "CreationDate": None}
        figure.savefig(file, format=file_format, dpi=dpi, metadata=metadata)
