"""The table of ``--metadata``: its join to the objects by ID, their selection, and their labels."""

import math
import re
import unicodedata
import warnings
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pe.errors import InputError
from gpu_pe.ids import format_names
from gpu_pe.io.tables import Table
from gpu_pe.sources.storage import Store, create_store

_NA_VALUES = {"na", "n/a", "#n/a", "<na>", "nan", "null"}  # from R, spreadsheets and pandas
_GROUPED_INTEGER = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_COLUMN_OPTIONS = "column", "color", "strata", "subjects"


class Metadata:
    """Labels for the objects: from ``table`` or, without one, the classes in their own file.

    Attributes
    ----------
    data
        The objects that ``--where`` and ``--drop-missing`` keep.
    excluded_count : int or None
        None if neither option was given.
    """

    def __init__(self, table: Table | None, data: Any, args: Namespace) -> None:
        self._args, self.data, self.excluded_count = args, data, None
        if table is None:
            for name in *_COLUMN_OPTIONS, "formula", "where":
                if getattr(args, name, None) is not None:
                    raise InputError(
                        f"--{name} names a column of a table; give that with --metadata FILE"
                    )
            if getattr(args, "drop_missing", False):
                raise InputError("--drop-missing needs a table; give that with --metadata FILE")
            return
        self.table, self._ids = table, get_join_ids(data, table.ids, table.name, args)
        if args.where or args.drop_missing:
            indices = self._select_objects()
            self.excluded_count = len(data) - len(indices)
            self._ids = tuple(self._ids[index] for index in indices)
            if self.excluded_count:
                self.data = replace(_take_objects(data, indices), ids=self._ids)

    def resolve_column(self, name: str | None, flag: str = "--column") -> str:
        """The name may be omitted if the table has only one column."""
        columns = self.table.columns
        if name is None and len(columns) != 1:
            raise InputError(
                f"choose a column of {self.table.name} with {flag}; it has "
                f"{format_names(columns, 30)}"
            )
        return columns[0] if name is None else name

    def get_cells(self, name: str, *, allow_absent: bool = False) -> list[str]:
        """A cell for each object. With ``allow_absent`` it is empty if the table lacks the ID."""
        table, ids = self.table, self._ids
        if not allow_absent:
            return table.column(name, ids)
        unmatched = {unicodedata.normalize("NFC", key): key for key in table.ids}
        present = [key for key in ids if unmatched.pop(unicodedata.normalize("NFC", key), None)]
        cells = dict(zip(present, table.column(name, present), strict=True))
        if unmatched and (absent := [key for key in ids if key not in cells]):
            mismatch = (
                f"{table.name} has {format_names(list(unmatched.values()))}, but lacks "
                f"{format_names(absent)}"
            )
            if not present:
                raise InputError(f"no ID of {self._args.file} has a label: {mismatch}")
            if not self.excluded_count:  # or the selection has reported it
                warnings.warn(f"{mismatch}, which have no label; check the spelling", stacklevel=1)
        return [cells.get(key, "") for key in ids]

    def get_groups(self, name: str | None) -> list[str]:
        """A label for each object. A missing one is an error."""
        if self._args.metadata is None:
            return self._get_file_classes()
        labels = self._get_complete_cells(name := self.resolve_column(name))
        self._check_categorical_column(name, labels)
        return labels

    def get_formula_data(self) -> dict[str, list[Any]]:
        """The columns of ``--formula`` and ``--condition``: floats for a covariate, else text."""
        data: dict[str, list[Any]] = {}
        for name, is_factor in self._list_formula_columns().items():
            data[name] = cells = self._get_complete_cells(name)
            declared_type = self.table.get_declared_type(name)
            if is_factor or self._args.categorical or declared_type == "categorical":
                continue
            numbers = list(map(_parse_number, cells))
            if not (text_indices := np.flatnonzero(np.isnan(numbers)).tolist()):
                self._check_decimal_mark(name, cells)
                data[name] = numbers
            elif declared_type == "numeric" or 2 * len(text_indices) < len(cells):
                raise InputError(
                    f"column {name!r} of {self.table.name} holds numbers, but "
                    f"{cells[text_indices[0]]!r} for {self._ids[text_indices[0]]!r}; correct that "
                    f"or, if the column is a factor, write C({name})"
                )
        return data

    def _check_decimal_mark(self, name: str, cells: list[str]) -> None:
        """Raise ``InputError`` if a comma or a point may separate thousands."""
        comma_cells = [cell for cell in cells if "," in cell]
        if comma_cells and (
            any("." in cell for cell in cells) or all(map(_GROUPED_INTEGER.fullmatch, comma_cells))
        ):
            raise InputError(
                f"the decimal mark of column {name!r} of {self.table.name} is ambiguous, as in "
                f"{comma_cells[0]!r}; write its numbers with a decimal point and no separator of "
                "thousands"
            )

    def _list_formula_columns(self) -> dict[str, bool]:
        """For each column in a formula, whether every use declares it a factor."""
        columns: dict[str, bool] = {}
        for option in "formula", "condition":
            if (formula := getattr(self._args, option, None)) is not None:
                from gpu_pe.analysis.formula import parse_formula

                for term in parse_formula(formula, self.table.columns):
                    columns |= {v.column: v.is_factor and columns.get(v.column, True) for v in term}
        return columns

    def _get_complete_cells(self, name: str) -> list[str]:
        labels = self.get_cells(name)
        pairs = zip(self._ids, labels, strict=True)
        if missing := {key: label for key, label in pairs if self._is_missing(label)}:
            na_value = max(missing.values())
            raise InputError(
                f"column {name!r} of {self.table.name} has no label for {len(missing):,} of "
                f"{len(labels):,} objects: {format_names(list(missing))}; --drop-missing leaves "
                "them out"
                + f"; if {na_value!r} is the name of a group, give --keep-na"
                * bool(na_value)
            )
        return labels

    def get_classes(self) -> list[str]:
        """A class for each object, or an empty string for an unlabelled one."""
        args = self._args
        name = args.metadata and self.resolve_column(args.column)
        cells = self.get_cells(name, allow_absent=True) if name else self._get_file_classes()
        labels = ["" if cell == args.unlabelled else cell for cell in cells]
        if na_value := next(filter(self._is_missing, filter(None, labels)), None):
            raise InputError(
                f"{na_value!r} could be a class, or mean that there is none; give --keep-na, or "
                f"--unlabelled {na_value!r}"
            )
        if name:
            self._check_categorical_column(name, list(filter(None, labels)))
        return labels

    def _get_file_classes(self) -> list[str]:
        if not (classes := getattr(self.data, "classes", None)):
            raise InputError(
                f"{self._args.file} holds no classes; give a table of them with --metadata"
            )
        return list(classes)

    def _is_missing(self, cell: str) -> bool:
        if cell in ("", getattr(self._args, "unlabelled", None)):
            return True
        return not self._args.keep_na and cell.casefold() in _NA_VALUES

    def _check_categorical_column(self, name: str, labels: list[str]) -> None:
        """Refuse a numeric column as a factor. A few integers are codes unless declared numeric."""
        from gpu_pe.geometry.labels import is_measurement

        declared_type = self.table.get_declared_type(name)
        if self._args.categorical or declared_type == "categorical":
            return
        levels = [level for level in dict.fromkeys(labels) if level.casefold() not in _NA_VALUES]
        numbers = list(map(_parse_number, levels))
        if not levels or any(map(math.isnan, numbers)):
            return
        column = f"column {name!r} of {self.table.name}"
        are_codes = all(map(float.is_integer, numbers)) and not is_measurement(numbers, len(labels))
        if declared_type == "numeric" or not are_codes:
            raise InputError(
                f"{column} is numeric ({format_names(levels, 3)}), but groups are categories; "
                "give --categorical if each of its values is a group"
            )

    def _select_objects(self) -> np.ndarray:
        """The indices of the objects that match ``--where`` and pass ``--drop-missing``."""
        args, is_selected = self._args, np.ones(len(self._ids), bool)
        allow_absent = args.drop_missing or hasattr(args, "unlabelled")
        for name, values in (args.where or {}).items():
            cells = self.get_cells(name, allow_absent=allow_absent)
            if unknown := values.difference(cells):
                raise InputError(
                    f"--where {name}={min(unknown)} matches no object; the column has "
                    f"{format_names(sorted(set(cells)), 30)}"
                )
            is_selected &= [cell in values for cell in cells]
        if args.drop_missing:
            names = [getattr(args, option, None) for option in _COLUMN_OPTIONS]
            names += self._list_formula_columns()
            if len(self.table.columns) == 1:
                names = list(self.table.columns)
            for name in filter(None, names):
                cells = self.get_cells(name, allow_absent=True)
                is_selected &= [not self._is_missing(cell) for cell in cells]
        if (count := is_selected.sum()) < 2:
            raise InputError(
                f"--where and --drop-missing leave {count} of {len(is_selected):,} objects, and at "
                "least 2 are needed"
            )
        return np.flatnonzero(is_selected)


def get_join_ids(data: Any, keys: Sequence[str], table_name: str, args: Namespace) -> Sequence[str]:
    """The objects' IDs. If they have none, a table's ``keys`` may be their row indices."""
    ids = data.ids or [str(row) for row in range(len(data))]
    if data.ids is None and set(ids) != set(keys):
        hint = "give them with --ids, or " if args.metric == "precomputed" else ""
        raise InputError(
            f"{args.file} has no IDs to join {table_name} by; {hint}number the objects in the "
            f"table from 0 to {len(ids) - 1}"
        )
    features = getattr(data, "features", None)
    if features and set(keys).isdisjoint(ids) and set(keys) >= set(features):
        raise InputError(
            f"{table_name} names the features of {args.file}, and none of its objects; say where "
            "the objects are with --objects-in rows or --objects-in columns"
        )
    return ids


class _Submatrix:
    """Some objects' rows and columns of a matrix on disk. Entries are read when it is sliced."""

    ndim = 2

    def __init__(self, store: Store, indices: np.ndarray) -> None:
        self._store, self._indices = store, indices
        self.shape, self.dtype = (len(indices), len(indices)), store.dtype

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        rows, columns = (self._indices[selection] for selection in index)
        block = self._store.read_block(rows, columns)
        if len(rows):
            self._store.release_rows(range(rows[0], rows[-1] + 1))
        return block


def _take_objects(data: Any, indices: np.ndarray) -> Any:
    if hasattr(data, "take"):
        return data.take(indices)
    store = create_store(data.values)
    is_in_memory = store.origin == "array"
    values = store.read_block(indices, indices) if is_in_memory else _Submatrix(store, indices)
    return replace(data, values=values)


def _parse_number(cell: str) -> float:
    """With either decimal mark. NaN for other text, such as 1_2, which ``float`` accepts."""
    try:
        return math.nan if "_" in cell else float(cell.replace(",", "."))
    except ValueError:
        return math.nan
