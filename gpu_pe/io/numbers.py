"""Reads a rectangular table of numbers in any supported format."""

from dataclasses import replace

from gpu_pe.atomic import PathLike
from gpu_pe.io.dialect import infer_numeric_dialect
from gpu_pe.io.formats import NUMBER_READERS, match_signature
from gpu_pe.io.formats.containers import open_payload
from gpu_pe.io.grid import Numbers
from gpu_pe.io.layout import infer_grid
from gpu_pe.io.options import Options
from gpu_pe.io.sample import read_sample


def read_numbers(
    path: PathLike,
    *,
    has_ids: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
    skip_lines: int = 0,
) -> Numbers:
    """Read a rectangular table of numbers, with or without IDs, from text, a workbook or NumPy.

    The options are those of ``read_distances``. An empty cell is an error.
    """
    options = Options(None, has_ids, delimiter, decimal, encoding, sheet, skip_lines)
    with open_payload(path, options) as file:
        if not (read_table := match_signature(file, NUMBER_READERS)):
            sample = read_sample(file, infer_numeric_dialect(file))
            return infer_grid(sample, is_square=False).read_numbers()
        table = read_table(file)
    is_square = table.values.shape == table.values.shape[:1] * 2
    return replace(table, columns=table.columns or table.rows) if is_square else table
