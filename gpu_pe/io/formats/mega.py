"""MEGA's distance format: commands, taxon names, then one triangle with any line wrapping."""

import re
from collections.abc import Iterator
from itertools import chain

import numpy as np

from gpu_pe.io.delimited import parse_lines
from gpu_pe.io.dialect import SPACE, Dialect
from gpu_pe.io.options import TRIANGLES
from gpu_pe.io.text import File, Line
from gpu_pe.sources.distance_matrix import DistanceMatrix, allocate_matrix, mirror_lower_triangle


def is_mega(file: File) -> bool:
    return re.match(r"(?i)\s*#mega(?!\S)", file.sample[0].text) is not None


def read_mega(file: File) -> DistanceMatrix:
    lines = _strip_comments(file)
    ids: list[str] = []
    id_lines: list[int] = []
    commands, in_command = "", False
    for line in lines:
        text = line.text.strip()
        if text.startswith("!") or in_command:
            commands, in_command = f"{commands} {text}", not text.endswith(";")
        elif text.startswith("#"):
            names = [re.sub(r"_?\{.*\}$", "", name) for name in re.split(r"\s+#", text[1:])]
            ids += names
            id_lines += [line.number] * len(names)
        elif ids:
            lines = chain([line], lines)
            break
    settings = dict(re.findall(r"(datatype|dataformat|ntaxa)\s*=\s*([\w-]+)", commands.lower()))
    if not settings.get("datatype", "distance").startswith("dist"):
        raise file.make_error(f"this MEGA file holds {settings['datatype']} data, not distances")
    n = len(ids)
    if settings.get("ntaxa", str(n)) != str(n) or not n:
        raise file.make_error(
            f"NTaxa is {settings.get('ntaxa', 'absent')}, but {n:,} taxa are named"
        )
    file.check_ids(ids, id_lines)
    rows = [row for _, row in parse_lines(file, Dialect(SPACE), lines)]
    lengths, pair_count = list(map(len, rows)), n * (n - 1) // 2
    if sum(lengths) != pair_count:
        raise file.make_error(
            f"{n:,} taxa need {pair_count:,} distances, but there are {sum(lengths):,}"
        )
    is_upper = _is_upper_triangle(file, settings.get("dataformat"), lengths, n)
    values, remaining = allocate_matrix(n, n), np.concatenate([[], *rows])
    for index, row in enumerate(values):
        target = row[index + 1 :] if is_upper else row[:index]
        target[:], remaining = np.split(remaining, [len(target)])
    mirror_lower_triangle(values.T if is_upper else values)
    return DistanceMatrix(values, tuple(ids))


def _is_upper_triangle(file: File, data_format: str | None, lengths: list[int], n: int) -> bool:
    """From ``layout``, else from DataFormat and the line ends, which must not contradict it."""
    if file.options.layout in TRIANGLES:
        return file.options.layout.startswith("upper")
    line_ends = set(np.cumsum(lengths).tolist())
    fits_upper = line_ends.issuperset(np.arange(n - 1, 0, -1).cumsum().tolist())
    fits_lower = line_ends.issuperset(np.arange(1, n).cumsum().tolist())
    declared = None if data_format is None else data_format.startswith("upper")
    inferred = None if fits_upper == fits_lower else fits_upper
    if len({declared, inferred} - {None}) != 1 and n > 3:
        raise file.make_error(
            f"DataFormat is {data_format or 'absent'}, and the line lengths do not confirm which "
            f"triangle this is; specify lower or upper with {file.options.format_flag('layout')}"
        )
    return bool(declared or inferred)  # up to three taxa, both triangles have the same order


def _strip_comments(file: File) -> Iterator[Line]:
    """The lines after ``#mega``. Comments are in square brackets, and may nest or span lines."""
    depth = 0
    for number, text in file.read_lines(file.sample[0].number + 1, skip=""):
        tokens = []
        for token in re.split(r"([][])", text):
            if token in ("[", "]"):
                depth = max(0, depth + (1 if token == "[" else -1))
            elif not depth:
                tokens.append(token)
        if (text := " ".join(tokens)).strip():
            yield Line(number, text)
