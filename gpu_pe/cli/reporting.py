"""The options and files of a command's report and figures."""

import shlex
import unicodedata
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpu_pe.cli.options import format_flag
from gpu_pe.errors import InputError

if TYPE_CHECKING:
    from gpu_pe.cli.inputs import Dataset
    from gpu_pe.io.tables import Table

_FORMATS, _FIGURES = ("svg", "pdf"), ("ordination", "spectrum", "dispersion")
_FIGURE_OPTIONS = "axes", "shape", "ellipses", "hulls", "arrows", "feature_arrows"
_FIGURE_INCHES, _FIGURE_DPI = (6.5, 5), 600
REPORT_FILES = "report.html", *(f"{name}.{suffix}" for name in _FIGURES for suffix in _FORMATS)

type Writer = Callable[[Path], object]


def add_options(parser: ArgumentParser, *, has_color: bool = False) -> None:
    """``has_color`` says that the command defines ``--color`` itself."""
    group = parser.add_argument_group("the report and figures")
    add = group.add_argument
    add("--report", action="store_true", help="also write report.html, an interactive page")
    add("--figure", choices=_FORMATS, help="also write the figures in this format")
    if not has_color:
        # --drop-missing reads args.color, and a colour must not change which objects are tested.
        add("--color", dest="point_color", metavar="NAME", help="the column that colours points")
    add("--axes", type=_parse_axes, metavar="I,J", help="the figure's axes (default: 1,2)")
    add("--shape", metavar="NAME", help="the column that chooses the figure's markers")
    add("--ellipses", action="store_true", help="draw each colour's 95%% normal ellipse")
    add("--hulls", action="store_true", help="draw each colour's convex hull")
    add("--arrows", action="append", metavar="NAME", help="draw this numeric column; repeatable")
    add("--feature-arrows", type=_parse_count, metavar="N", help="draw the N best-fitting features")


def _parse_count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def _parse_axes(text: str) -> list[int]:
    if text.count(",") > 1:
        raise ArgumentTypeError(f"must be one or two axis numbers, not {text!r}")
    return list(map(_parse_count, text.split(",")))


class Report:
    """The page and the figures that the options request. They are checked before the long work.

    Attributes
    ----------
    names : list of str
        The files, in the order of ``build_writers``. Empty if none is requested.
    """

    def __init__(self, args: Namespace, *, has_dispersion: bool = False) -> None:
        self._args = args
        self._color_name = getattr(args, "point_color", None) or getattr(args, "color", None)
        self._figures = _FIGURES[: 3 if has_dispersion else 2] if args.figure else ()
        self.names = ["report.html"] * args.report
        self.names += [f"{name}.{args.figure}" for name in self._figures]
        for name in _FIGURE_OPTIONS:
            if getattr(args, name) and not args.figure:
                raise InputError(f"{format_flag(name)} needs --figure svg or --figure pdf")
        if self._color_name and not self.names and hasattr(args, "point_color"):
            raise InputError("--color needs --report or --figure")
        if self.names and args.output is None and not getattr(args, "dry_run", False):
            raise InputError(f"{self.names[0]} needs an output directory; give -o DIR")
        self._page_options: dict[str, Any] = {}
        self._plot_options: dict[str, Any] = {}

    def read_dataset(self, dataset: "Dataset") -> None:
        """Take the labels and features of a command's input."""
        from gpu_pe.cli.metadata import get_join_ids
        from gpu_pe.ids import match_ids

        if not self.names:
            return
        args, data = self._args, dataset.data
        table, rows, default_color = None, [-1] * len(data), getattr(args, "column", None)
        if args.metadata is not None:
            table = dataset.metadata.table
            ids = get_join_ids(data, table.ids, table.name, args)
            rows = match_ids(table.ids, ids, source_name=table.name).tolist()
        if getattr(args, "formula", None):  # its first factor, or else its first covariate
            variables = dataset.metadata.get_formula_data()
            default_color = min(variables, key=lambda key: not isinstance(variables[key][0], str))
        self.read_labels(table, rows, data.ids, default_color, getattr(data, "classes", None))
        if args.feature_arrows:
            features = _build_feature_frame(data, args)
            self._plot_options |= {"features": features, "max_features": args.feature_arrows}

    def read_labels(
        self,
        table: "Table | None",
        rows: list[int],
        ids: Sequence[str] | None,
        default_color: str | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        """Take the objects' ``rows`` of ``table``, and the classes in their own file."""
        import pandas as pd

        from gpu_pe.report.arrows import standardize_columns
        from gpu_pe.report.colors import as_numbers, as_shapes

        args = self._args
        columns = ({"class": list(classes)} if classes else {}) | take_columns(table, rows)

        def get_column(name: str, flag: str) -> list[str]:
            if table is None:
                raise InputError(
                    f"{flag} names a column of a table; give that with --metadata FILE"
                )
            return _take_cells(table.column(name), rows)

        if table is not None and len(table.columns) == 1:
            default_color = table.columns[0]
        name = self._color_name or default_color
        labels = get_column(name, "--color") if name else list(classes or ())
        if (args.ellipses or args.hulls) and (not labels or as_numbers(labels) is not None):
            raise InputError("--ellipses and --hulls need a column of groups; give it with --color")
        colors = {"color": labels, "color_name": name or "class"} if labels else {}
        self._page_options = colors | {"metadata": columns}
        self._plot_options = colors | {
            key: getattr(args, key) for key in ("axes", "ellipses", "hulls")
        }
        if args.shape:
            as_shapes(shapes := get_column(args.shape, "--shape"))
            self._plot_options["shape"] = pd.Series(shapes, ids, name=args.shape)
        if args.arrows:
            covariates = {name: get_column(name, "--arrows") for name in args.arrows}
            standardize_columns(covariates, len(rows), ids, "--arrows")
            self._plot_options["covariates"] = covariates

    def build_writers(self, result: Any, distances: Any, **page_options: Any) -> list[Writer]:
        """For ``names``. The arguments are those of ``render_report``."""
        if not self.names:
            return []
        from gpu_pe.report import plots
        from gpu_pe.report.markup import save_figure

        args, writers = self._args, list[Writer]()
        options: dict[str, Any]
        if args.report:
            from gpu_pe.report.page import render_report

            method = {"Input": args.file, "Command": shlex.join(["gpu-pe", *args.argv])}
            if args.rarefy is not None:
                method["Transform"] = f"rarefaction to {args.rarefy:,}"
            options = self._page_options | page_options | {"method": method, "seed": args.seed}
            page = render_report(result, distances, title=args.file.name, **options)
            writers.append(lambda path: path.write_text(page, "utf-8", "replace"))
        options = self._plot_options | {"projected": page_options.get("projected")}
        drawers: dict[str, Callable[..., object]] = {
            "ordination": partial(plots.plot_embedding, result, **options),
            "spectrum": partial(plots.plot_spectrum, result),
        }
        if "dispersion" in self._figures:
            permdisp, groups = page_options["tests"][-1], page_options["groups"]
            drawers["dispersion"] = partial(plots.plot_dispersions, permdisp, groups)
        save = partial(save_figure, file_format=args.figure, inches=_FIGURE_INCHES, dpi=_FIGURE_DPI)
        return writers + [partial(save, drawers[name]) for name in self._figures]

    def build_test_writers(
        self, dataset: "Dataset", tests: list[Any], groups: Any = None
    ) -> list[Writer]:
        """For a command that has no ordination of its own: embeds the objects first."""
        if not self.names:
            return []
        import pandas as pd

        from gpu_pe.geometry.embed import embed

        if groups is not None:
            groups = pd.Series(groups, dataset.input.ids, name=self._args.column)
        axis_count = min(max(10, *self._args.axes or [1]), dataset.input.n)
        embedding = embed(dataset.input, axis_count, seed=self._args.seed)
        return self.build_writers(embedding, dataset.input, tests=tests, groups=groups)


def find_rows(table: "Table | None", ids: Sequence[str] | None, count: int) -> list[int]:
    """The table's row for each of ``count`` objects, or -1 if it has none."""
    if table is None or ids is None:
        return [-1] * count
    rows = {unicodedata.normalize("NFC", key): row for row, key in enumerate(table.ids)}
    return [rows.get(unicodedata.normalize("NFC", key), -1) for key in ids]


def take_columns(table: "Table | None", rows: list[int]) -> dict[str, list[str]]:
    """Every column's cells at ``rows``."""
    if table is None:
        return {}
    columns = {}
    for name, cells in zip(table.columns, table.cells, strict=True):
        # A column that is only displayed must not fail a run, or warn about its spellings.
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            cells = table.column(name)
        columns[name] = _take_cells(cells, rows)
    return columns


def _take_cells(cells: list[str], rows: list[int]) -> list[str]:
    return [cells[row] if row >= 0 else "" for row in rows]


def _build_feature_frame(data: Any, args: Namespace) -> Any:
    import pandas as pd

    from gpu_pe.metrics.sparse import as_dense

    if getattr(data, "kind", None) not in ("table", "sparse"):
        raise InputError(
            f"--feature-arrows needs a table of features and --metric, not {args.file}"
        )
    frame = pd.DataFrame(as_dense(data).values, data.ids, data.features)
    if args.relative_abundance:
        frame = frame.div(frame.sum(axis=1).replace(0, 1), axis=0)
    return frame
