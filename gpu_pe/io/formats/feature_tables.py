"""Feature tables whose leading columns are not features: mothur's and PLINK's."""

import re
from dataclasses import replace
from typing import NoReturn

import numpy as np

from gpu_pe.io.dialect import SPACE, Dialect
from gpu_pe.io.grid import Grid, Numbers
from gpu_pe.io.id_files import make_plink_ids
from gpu_pe.io.layout import make_grid, select_record_cells
from gpu_pe.io.sample import read_sample
from gpu_pe.io.text import File

_SHARED_HEADER = re.compile(r'(?i)"?label"?([\s,;])\s*"?group"?\1\s*"?num[a-z]+"?\1')
_COUNT_HEADER = re.compile(r'(?i)"?representative[_ ]sequence"?([\s,;])\s*"?total\b')
_COMPRESSED_ROW = re.compile(r"(\S+)\s+(\d{1,15})((?:\s+\d{1,9},\d{1,15})*+)\s*")
_RAW_HEADER = re.compile(r'"?#?FID"?([\s,;])\W*IID\W+PAT\W+MAT\W+SEX\W+PHENOTYPE\b')


def is_mothur_shared(file: File) -> bool:
    return _match_header(file, _SHARED_HEADER) is not None


def is_mothur_count_table(file: File) -> bool:
    return _match_header(file, _COUNT_HEADER) is not None


def is_compressed_table(file: File) -> bool:
    return file.sample[0].text.startswith("#Compressed") and is_mothur_count_table(file)


def is_plink_raw(file: File) -> bool:
    return _match_header(file, _RAW_HEADER) is not None


def reject_table(file: File) -> NoReturn:
    raise file.make_error(
        "it is a feature table, not distances; specify --metric (read_objects in Python)"
    )


def read_mothur_shared(file: File) -> Numbers:
    """The columns are label, Group and numOtus, then one for each OTU."""
    grid = _make_grid(file, _SHARED_HEADER, id_column=1, first_value_column=3)
    if len(labels := {label for label, _ in _read_leading_cells(grid)}) > 1:
        raise file.make_error(f"it has the labels {sorted(labels)}; keep the rows of one label")
    return _read_numbers(grid)


def read_mothur_count_table(file: File) -> Numbers:
    """The columns are the sequence and its total, then one for each sample."""
    if is_compressed_table(file):
        raise file.make_error(
            "this count table is in mothur's compressed format, which is read only as a feature "
            "table; specify --metric (read_objects in Python)"
        )
    return _read_numbers(_make_grid(file, _COUNT_HEADER, id_column=0, first_value_column=2))


def read_compressed_table(file: File) -> Numbers:
    """Each row has a sequence, its total, and a pair "sample,count" for each nonzero count."""
    from scipy.sparse import csr_array

    lines = file.read_lines(skip=r"\s*|#.*")
    header_line, header = next(lines)
    samples = header.split()[2:]
    file.check_ids(samples, [header_line] * len(samples), 3)
    names, line_numbers, rows = [], [], []
    for line, text in lines:
        if not (match := _COMPRESSED_ROW.fullmatch(text)):
            raise file.make_error("expected a name, a total and pairs such as 1,6", line)
        pairs = np.array(match[3].replace(",", " ").split(), np.int64).reshape(-1, 2)
        if not all(1 <= number <= len(samples) for number in pairs[:, 0].tolist()):
            raise file.make_error(f"a sample number is not between 1 and {len(samples):,}", line)
        if (total := pairs[:, 1].sum()) != int(match[2]):
            raise file.make_error(f"the counts sum to {total}, but the total is {match[2]}", line)
        names.append(match[1])
        line_numbers.append(line)
        rows.append(pairs)
    if not (rows and samples):
        raise file.make_error("the table has no rows, or no columns of values", header_line)
    file.check_ids(names, line_numbers)
    sample_numbers, counts = np.concatenate(rows).T
    offsets = np.cumsum([0, *map(len, rows)])
    values = csr_array((counts, sample_numbers - 1, offsets), (len(names), len(samples)))
    return Numbers(values, tuple(names), tuple(samples))


def read_plink_raw(file: File, *, allow_missing: bool = False) -> Numbers:
    """The columns are FID, IID, PAT, MAT, SEX and PHENOTYPE, then one for each variant."""
    grid = _make_grid(file, _RAW_HEADER, id_column=None, first_value_column=6)
    ids = make_plink_ids(_read_leading_cells(grid), 1)
    file.check_ids(ids, (line for line, _ in file.read_lines(grid.sample[0].line)))
    return replace(_read_numbers(grid, allow_missing), rows=tuple(ids))


def read_plink_genotypes(file: File) -> Numbers:
    """A missing call is NaN, which ``snp`` skips and other metrics reject."""
    return read_plink_raw(file, allow_missing=True)


def _match_header(file: File, pattern: re.Pattern[str]) -> tuple[int, str] | None:
    """The header's line number and delimiter."""
    matches = ((line, pattern.match(text)) for line, text in file.sample)
    return next(((line, match[1]) for line, match in matches if match), None)


def _make_grid(
    file: File, pattern: re.Pattern[str], id_column: int | None, first_value_column: int
) -> Grid:
    header_line, delimiter = _match_header(file, pattern) or (1, SPACE)
    sample = read_sample(file, Dialect(delimiter))
    records = [record for record in sample.records if record.line >= header_line]
    if len(records) < 2 or len(records[0].cells) <= first_value_column:
        raise file.make_error("the table has no rows, or no columns of values", header_line)
    columns = [] if id_column is None else [id_column]
    columns += range(first_value_column, len(records[0].cells))
    header, *body = (select_record_cells(record, columns) for record in records)
    return make_grid(sample, header, body, id_column is not None, columns)


def _read_numbers(grid: Grid, allow_missing: bool = False) -> Numbers:
    return grid.read_numbers(max(grid.columns or [0]) + 1, allow_missing=allow_missing)


def _read_leading_cells(grid: Grid) -> list[list[str]]:
    """The first two cells of every row."""
    batches = grid.map_rows(lambda rows: zip(rows.get_text(0), rows.get_text(1), strict=True))
    return [list(cells) for batch in batches for cells in batch]
