"""Reader options for ambiguous files. The command line imports this module before NumPy."""

from dataclasses import dataclass

from gpu_pe.errors import InputError

TRIANGLES = "lower", "upper", "lower-diagonal", "upper-diagonal"
LAYOUTS = "square", *TRIANGLES, "pairs", "condensed", "phylip"
HAS_IDS = "both", "rows", "columns", "none"
DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "space": " "}


@dataclass(frozen=True)
class Options:
    """The reader infers an option that is None. ``id_count`` is the length of an ID file."""

    layout: str | None = None
    has_ids: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    skip_lines: int = 0
    flag_prefix: str = "--"
    id_count: int | None = None
    value_column: str | int | None = None
    percent_identity: bool | None = None

    def __post_init__(self) -> None:
        for name, choices in ("layout", LAYOUTS), ("has_ids", HAS_IDS), ("decimal", (".", ",")):
            if (value := getattr(self, name)) not in (None, *choices):
                raise InputError(f"{name} must be one of {choices}, not {value!r}")
        if self.delimiter not in (None, *DELIMITERS) and len(self.delimiter or "") != 1:
            raise InputError(
                f"delimiter must be one character or one of {tuple(DELIMITERS)}, "
                f"not {self.delimiter!r}"
            )
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise InputError(f"{self.encoding!r} is no known encoding; try windows-1252") from None
        if self.skip_lines < 0:
            raise InputError(f"skip_lines cannot be negative, but is {self.skip_lines}")

    def format_flag(self, name: str) -> str:
        """The name of an option in an error message.

        >>> Options().format_flag("has_ids")
        '--has-ids (has_ids= in Python)'
        """
        return f"{self.flag_prefix}{name.replace('_', '-')} ({name}= in Python)"
