"""Allele profiles of cgMLST schemes: a header of loci, then a row of calls for each isolate."""

import csv
import math
import re

import numpy as np

from gpu_pe.io.text import File
from gpu_pe.metrics import Objects

_MISSING_CODES = "LNF|PLOT[35]?|PLNF|LOTSC|NIPH|NIPHEM|ALM|ASM|PAMA"
_SIGNATURE = re.compile(rf"[\t,]({_MISSING_CODES}|INF-\*?\d+)\s*([\t,]|$)")
_MISSING_CALL = re.compile(rf"{_MISSING_CODES}|0|-\d*|\??|NA?")
_ALLELE = re.compile(r"(?:INF-)?\*?(\d{1,15})")


def is_allele_profiles(file: File) -> bool:
    """By chewBBACA's header, or by one of its codes in the first rows."""
    header, *rows = (text for _, text in file.sample)
    return header.startswith(("FILE\t", "#FILE\t")) or any(map(_SIGNATURE.search, rows))


def read_allele_profiles(file: File) -> Objects:
    """A missing call is NaN, which ``snp`` skips and other metrics reject."""
    delimiter = "\t" if "\t" in file.sample[0].text else ","
    records = (
        (line, next(csv.reader([text], delimiter=delimiter))) for line, text in file.read_lines()
    )
    header_line, (_, *loci) = next(records)
    file.check_ids(loci, [header_line] * len(loci), 2)
    if "ST" in loci:
        raise file.make_error("the column 'ST' is a sequence type, not a locus; remove it")
    ids, lines, rows, alleles = [], [], [], dict[str, float]()
    for line, (name, *cells) in records:
        if len(cells) != len(loci):
            raise file.make_error(f"{len(cells):,} calls under {len(loci):,} loci", line)
        for cell in sorted(set(cells).difference(alleles)):
            if _MISSING_CALL.fullmatch(cell.strip()):
                alleles[cell] = math.nan
            elif match := _ALLELE.fullmatch(cell.strip()):
                alleles[cell] = int(match[1])
            else:
                message = f"{cell!r} is neither an allele number nor the code of a missing call"
                raise file.make_error(message, line, cells.index(cell) + 2)
        ids.append(name.strip())
        lines.append(line)
        rows.append(np.fromiter(map(alleles.__getitem__, cells), np.float64, len(cells)))
    if not (rows and loci):
        raise file.make_error("the table has no rows, or no loci", header_line)
    file.check_ids(ids, lines)
    return Objects(np.array(rows), np.arange(len(rows) + 1), "table", tuple(ids), tuple(loci))
