"""The two formats of the UCR and UEA time series archives."""

import re
from collections.abc import Iterator

import numpy as np

from gpu_pe.errors import InputError
from gpu_pe.io.cells import MISSING, decode_numbers, to_arrow
from gpu_pe.io.delimited import Rows, map_rows, parse_lines
from gpu_pe.io.dialect import Dialect, infer_decimal, infer_numeric_dialect, is_number
from gpu_pe.io.formats.strings import get_first_content_line
from gpu_pe.io.sample import Sample, read_sample
from gpu_pe.io.text import File, Line
from gpu_pe.metrics.objects import Objects, compute_offsets

UCR_FILE_NAME = re.compile(r"_(TRAIN|TEST)\b")
_INTEGER = re.compile(r"(?i)[-+]?\d+(\.0*)?(e\+00)?")


def is_ucr(sample: Sample) -> bool:
    """Only the file name identifies it. Otherwise a first column of likely classes is an error."""
    if not all(is_number(cell) or cell in MISSING for cell in sample.records[0].cells):
        return False
    if UCR_FILE_NAME.search(sample.file.path.name):
        return True
    rows = [cells for _, cells in sample.records if len(cells) > 2]
    labels = [cells[0] for cells in rows]
    are_classes = len(set(labels)) < len(labels) and all(map(_INTEGER.fullmatch, labels))
    values = (cell for cells in rows for cell in cells[1:20] if is_number(cell))
    if are_classes and not all(map(_INTEGER.fullmatch, values)):
        raise make_ucr_ambiguity_error(sample.file)
    return False


def make_ucr_ambiguity_error(file: File, hint: str = "") -> InputError:
    return file.make_error(
        "the first column could hold values, or class labels as in the UCR archive; specify "
        f"'table' or 'ucr' with {file.options.format_flag('format')}{hint}"
    )


def read_ucr(file: File) -> Objects:
    """A class label and a series on each line. Shorter series may be padded with NaN."""
    dialect = infer_numeric_dialect(file)
    dialect = infer_decimal(file, dialect, read_sample(file, dialect).records)

    def parse_rows(rows: Rows) -> tuple[list[str], np.ndarray, np.ndarray]:
        values, counts = rows.parse_numbers(1, allow_missing=True)
        if not (counts.all() and np.isfinite(values).all()):
            parts = np.split(values, counts.cumsum()[:-1])
            parts = [part[: np.flatnonzero(part == part).max(initial=-1) + 1] for part in parts]
            for line, part in zip(rows.lines, parts, strict=True):
                _check_series(file, line, part)
            values, counts = np.concatenate(parts), np.array(list(map(len, parts)))
        return rows.get_text(0), values, counts

    label_batches, values, lengths = zip(*map_rows(parse_rows, file, dialect, 1), strict=True)
    labels = [label for batch in label_batches for label in batch]
    canonical = {label: _normalize_label(label, dialect) for label in set(labels)}
    fraction_count = sum(
        is_number(c) and not c.lstrip("+-").isdecimal() for c in canonical.values()
    )
    if 2 * fraction_count > len(labels) > 4:
        raise file.make_error(
            "the first column holds values, where a UCR file has class labels; add any class to "
            f"each series, or specify 'table' with {file.options.format_flag('format')}"
        )
    offsets, classes = compute_offsets(np.concatenate(lengths)), map(canonical.__getitem__, labels)
    return Objects(np.concatenate(values)[:, None], offsets, "series", classes=tuple(classes))


def _normalize_label(label: str, dialect: Dialect) -> str:
    """The archive writes one class as both 2 and 2.0000000e+00."""
    numbers = decode_numbers(to_arrow([label]), dialect.decimal, dialect.is_grouped)
    return str(int(numbers[0])) if numbers.size and numbers[0].is_integer() else label


def is_ts(file: File) -> bool:
    return (
        bool(re.match(r"@\w+(\s|$)", get_first_content_line(file))) or ".ts" in file.path.suffixes
    )


def read_ts(file: File) -> Objects:
    """The format of aeon and sktime: a header of @ lines, then ``channel:channel:label``."""
    lines = (line for line in file.read_lines() if not line.text.lstrip().startswith(("#", "%")))
    header: dict[str, str] = {}
    for number, text in lines:
        key, value, *_ = *text.lower().split(), ""
        if key == "@data":
            break
        if not key.startswith("@"):
            raise file.make_error("the series of a .ts file come after a line @data", number)
        header[key] = value
    if header.get("@timestamps") == "true":
        raise file.make_error("series with time stamps are not supported; save only their values")
    has_labels = "true" in (header.get("@classlabel"), header.get("@targetlabel"))
    classes: list[str] = []
    channel_counts: list[int] = []

    def split_channels() -> Iterator[Line]:
        for number, text in lines:
            fields = text.strip().removesuffix(":").split(":")
            if has_labels:
                classes.append(fields.pop().strip())
            channel_counts.append(len(fields))
            if not fields:
                raise file.make_error("the header declares a class label after a colon", number)
            if len(fields) != channel_counts[0]:
                raise file.make_error(
                    f"{len(fields)} channels, but the first series has {channel_counts[0]}", number
                )
            yield from (Line(number, field.replace("?", "NaN")) for field in fields)

    channels_by_line: dict[int, list[np.ndarray]] = {}
    for line, channel in parse_lines(file, Dialect(","), split_channels(), allow_missing=True):
        _check_series(file, line, channel)
        channels_by_line.setdefault(line, []).append(channel)
    if not channels_by_line:
        raise file.make_error("there are no series after a line @data")
    for line, channels in channels_by_line.items():
        if len(set(lengths := list(map(len, channels)))) > 1:
            raise file.make_error(f"the channels differ in length: {lengths}", line)
    series = list(map(np.column_stack, channels_by_line.values()))
    offsets = compute_offsets(np.array(list(map(len, series))))
    return Objects(np.concatenate(series), offsets, "series", classes=tuple(classes) or None)


def _check_series(file: File, line: int, values: np.ndarray) -> None:
    if not len(values):
        raise file.make_error("the series is empty", line)
    for index in np.flatnonzero(~np.isfinite(values))[:1]:
        raise file.make_error(f"value {index + 1} of the series is missing or infinite", line)
