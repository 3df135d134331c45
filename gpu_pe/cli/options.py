"""Options that mean the same in every subcommand."""

import unicodedata
from argparse import (
    Action,
    ArgumentError,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
)
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpu_pe.errors import InputError
from gpu_pe.io.options import DELIMITERS, HAS_IDS, LAYOUTS
from gpu_pe.memory import parse_bytes
from gpu_pe.metrics import METRICS

if TYPE_CHECKING:
    from gpu_pe.backends import BackendRequest

type OptionSettings = dict[str, dict[str, Any]]
"""From an option's name to the keywords of ``add_argument``."""


def _parse_seed(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"must be an integer of at least 0, not {text!r}")
    return int(text)


def _parse_directory(text: str) -> Path:
    path = Path(text)
    if path.suffix in (".tsv", ".csv", ".txt", ".html", ".npy", ".npz") and not path.is_dir():
        raise ArgumentTypeError(f"must be a directory, but {text} is a file name")
    return path


def _parse_size(text: str) -> int:
    try:
        return parse_bytes(text)
    except InputError as error:
        raise ArgumentTypeError(str(error)) from None


class _StoreOnce(Action):
    def __call__(self, parser: ArgumentParser, args: Namespace, value: Any, *_: Any) -> None:
        if getattr(args, self.dest) is not None:
            raise ArgumentError(self, "takes one factor; run the command once for each")
        setattr(args, self.dest, value)


class _AddCondition(Action):
    """Collects a dict from each column's name to the set of its accepted values."""

    def __call__(self, parser: ArgumentParser, args: Namespace, text: Any, *_: Any) -> None:
        name, separator, value = text.partition("=")
        if not (name and separator):
            raise ArgumentError(self, f"must have the form COLUMN=VALUE, not {text!r}")
        args.where = args.where or {}
        args.where.setdefault(name.strip(), set()).add(unicodedata.normalize("NFC", value.strip()))


class _DryRun(Action):
    """A dry run writes nothing, so it needs no ``--output``."""

    def __call__(self, parser: ArgumentParser, args: Namespace, *_: Any) -> None:
        args.dry_run = True
        for action in parser._actions:
            action.required &= action.dest != "output"


_OPTIONS: OptionSettings = {
    "backend": {
        "choices": ["auto", "cpu", "cuda"],
        "default": "auto",
        "help": "auto (the default) selects the GPU for a job large enough to run faster there",
    },
    "scheduler": {"metavar": "ADDRESS", "help": "run on this Dask cluster"},
    "seed": {"type": _parse_seed, "default": 0, "help": "for random choices (default: 0)"},
    "landmarks": {"type": int, "metavar": "L", "help": "approximate, from distances to L objects"},
    "rarefy": {
        "type": int,
        "metavar": "DEPTH",
        "help": "subsample each sample to this total, and drop those that have less",
    },
}
FILE_OPTIONS: OptionSettings = {
    "delimiter": {"metavar": "CHAR", "help": f"a character, or {', '.join(DELIMITERS)}"},
    "encoding": {"metavar": "NAME", "help": "such as windows-1252 (default: UTF-8, or by its BOM)"},
    "sheet": {
        "metavar": "NAME",
        "help": "the worksheet, or the array in a .npz, HDF5 or Zarr file",
    },
    "skip_lines": {"metavar": "N", "type": int, "help": "lines to skip at the start"},
}
NUMBER_OPTIONS: OptionSettings = {
    "has_ids": {"choices": HAS_IDS, "help": "which of the rows and the columns have IDs"},
    "decimal": {"choices": [".", ","], "metavar": "MARK", "help": "the decimal mark: . or ,"},
    **FILE_OPTIONS,
}
MATRIX_OPTIONS: OptionSettings = {
    "layout": {"choices": LAYOUTS, "metavar": "NAME", "help": ", ".join(LAYOUTS)},
    "ids": {"type": Path, "metavar": "FILE", "help": "one ID a line, for a matrix that has none"},
    "value_column": {"metavar": "NAME", "help": "the column of distances in a list of pairs"},
    "percent_identity": {
        "action": BooleanOptionalAction,
        "help": "whether the values are identities, such as ANI, to subtract from 100",
    },
    "rounding": {
        "type": float,
        "metavar": "STEP",
        "help": "the step to which the distances were rounded, such as 0.01; 0 if they are exact",
    },
}
OBJECT_OPTIONS: OptionSettings = {
    "format": {
        "choices": ["table", "ucr", "ts", "fasta", "alleles", "lines"],
        "help": "of raw objects (default: detected from the file)",
    },
    "objects_in": {
        "choices": ["rows", "columns"],
        "help": "of a feature table (default: rows, or columns under '#OTU ID')",
    },
}
_FLAG = {"action": "store_true", "default": None}
METRIC_OPTIONS: OptionSettings = {
    "tree": {"type": Path, "metavar": "FILE", "help": "for UniFrac: Newick or .qza"},
    "taxa": {"type": Path, "metavar": "FILE", "help": "a tip name for each unnamed column"},
    "relative_abundance": _FLAG | {"help": "divide each sample by its total first"},
    "pseudocount": {"type": float, "metavar": "COUNT", "help": "for aitchison (default: 0)"},
    "normalize": _FLAG | {"help": "divide snp by the number of sites called in both"},
    "genotypes": {
        "action": BooleanOptionalAction,
        "help": "for snp: whether 0 is a genotype, not a missing allele",
    },
    "count_missing": _FLAG | {"help": "let hamming count N and gaps as letters"},
    "window": {"type": int, "metavar": "STEPS", "help": "DTW's largest shift (default: any)"},
    "matrix": {
        "type": Path,
        "metavar": "NAME",
        "help": "a substitution matrix or its file (default: BLOSUM62)",
    },
    "gap_open": {"type": float, "metavar": "COST", "help": "of a gap's first letter (default: 11)"},
    "gap_extend": {"type": float, "metavar": "COST", "help": "of each further one (default: 1)"},
}
RAW_OBJECT_OPTIONS = *METRIC_OPTIONS, "rarefy", *OBJECT_OPTIONS


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_options(parser: Any, *names: str) -> None:
    """``names`` are keys of this module's tables."""
    settings = _OPTIONS | MATRIX_OPTIONS | NUMBER_OPTIONS | METRIC_OPTIONS | OBJECT_OPTIONS
    for name in names:
        parser.add_argument(format_flag(name), **settings[name])


def add_output(parser: ArgumentParser, *, required: bool = True) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=_parse_directory,
        required=required,
        metavar="DIR",
        help="the output directory",
    )


def add_input_options(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a distance matrix; with --metric, raw objects")
    parser.add_argument("--squared", action="store_true", help="the file holds squared distances")
    parser.add_argument(
        "--similarities", action="store_true", help="the file holds similarities, or a kernel"
    )
    add_options(parser, "backend")
    group = parser.add_argument_group("large jobs")
    group.add_argument(
        "--memory",
        type=_parse_size,
        metavar="SIZE",
        help="a budget such as 8GB (default: the available memory)",
    )
    add_options(group, "scheduler")
    group.add_argument(
        "--dry-run", action=_DryRun, nargs=0, default=False, help="print the plan, and do no work"
    )
    add_metric_options(parser)
    add_number_options(parser, matrix=True)


def add_number_options(parser: ArgumentParser, *, matrix: bool) -> None:
    """For any numeric table; with ``matrix``, also those that only `read_matrix` applies."""
    group = parser.add_argument_group("reading numbers (needed only if an error asks for one)")
    add_options(group, *(MATRIX_OPTIONS if matrix else ()), *NUMBER_OPTIONS)


def add_metadata_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("reading --metadata (needed only if an error asks for one)")
    group.add_argument("--id-column", metavar="NAME", help="the IDs' column (default: the first)")
    add_prefixed_options(group, "metadata_", FILE_OPTIONS)


def add_prefixed_options(group: Any, prefix: str, options: OptionSettings) -> None:
    """Copies of ``options``, for another input file."""
    for name, settings in options.items():
        help_text = f"as {format_flag(name)}"
        group.add_argument(format_flag(prefix + name), **settings | {"help": help_text})


def add_metric_options(parser: ArgumentParser, *, required: bool = False) -> None:
    group = parser.add_argument_group("distances between raw objects")
    group.add_argument(
        "--metric",
        default="precomputed",
        required=required,
        metavar="NAME",
        help=", ".join(METRICS) + ("" if required else " (default: the file holds distances)"),
    )
    add_options(group, *RAW_OBJECT_OPTIONS)


def add_metadata(parser: ArgumentParser, help_suffix: str) -> None:
    """``--metadata``, and the options that select objects by it."""
    parser.add_argument(
        "--metadata",
        type=Path,
        metavar="FILE",
        help=f"a table with a row for each object's ID, such as a QIIME mapping file{help_suffix}",
    )
    parser.add_argument(
        "--where",
        action=_AddCondition,
        metavar="COLUMN=VALUE",
        help="keep only the objects with this value; repeat it for further values or columns",
    )
    parser.add_argument(
        "--drop-missing", action="store_true", help="leave out the objects that have no label"
    )
    parser.add_argument("--keep-na", action="store_true", help="take NA as the name of a group")
    add_metadata_options(parser)


def add_labels(parser: ArgumentParser) -> None:
    add_metadata(parser, " (default: the classes in a UCR or .ts file)")
    parser.add_argument(
        "--column", action=_StoreOnce, metavar="NAME", help="the groups' column, if it has several"
    )
    parser.add_argument(
        "--categorical", action="store_true", help="take each value of a numeric column as a group"
    )


def get_keywords(args: Namespace, names: Iterable[str], prefix: str = "") -> dict[str, Any]:
    """The options that were set on the command line."""
    values = {name: getattr(args, prefix + name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def get_backend_request(args: Namespace) -> "BackendRequest":
    from gpu_pe.backends import BackendRequest

    return BackendRequest(args.backend, is_one_shot=True)


def connect_scheduler(args: Namespace) -> Any:
    """A context manager that gives a Dask client, or None without ``--scheduler``."""
    if args.scheduler is None:
        return nullcontext()
    from gpu_pe.sources.distributed.cluster import connect_client

    return connect_client(args.scheduler)
