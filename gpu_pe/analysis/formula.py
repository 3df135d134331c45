"""The terms of a model formula, as columns of numbers.

A formula is never evaluated. Its variables are replaced by placeholders, formulaic expands the
operators between those, and the columns are built here.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import date, timedelta
from typing import Any, NamedTuple

import numpy as np

from gpu_pe.errors import InputError, TooLargeError
from gpu_pe.geometry.labels import align_labels, as_numbers, build_grouping
from gpu_pe.ids import format_names

_NUMERIC_TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "sqrt", "square")
}
_TRANSFORMS = ("C", "factor", *_NUMERIC_TRANSFORMS)
_TIME_TYPES = date, timedelta
_SUMMARY_ROWS = "Residual", "Total"  # of a table of terms, whose index must be unique
_MAX_EXPANDED_TERMS = 100_000
_MAX_DESIGN_ENTRIES = 1 << 28


class Variable(NamedTuple):
    column: str
    transform: str | None

    def __str__(self) -> str:
        if self.transform:
            return f"{self.transform}({self.column})"
        return f"`{self.column}`" if self.column in _SUMMARY_ROWS else self.column

    @property
    def is_factor(self) -> bool:
        return self.transform in ("C", "factor")


class Term(NamedTuple):
    """A main effect or an interaction. ``columns`` is (n, len(column_names)) float64."""

    name: str
    variables: frozenset[Variable]
    column_names: list[str]
    columns: np.ndarray

    @property
    def is_covariate(self) -> bool:
        return len(self.variables) == 1 and self.column_names == [self.name]


def parse_formula(formula: str, column_names: Iterable[str]) -> list[tuple[Variable, ...]]:
    """The variables of each term: main effects first, then interactions by degree.

    Examples
    --------
    >>> terms = parse_formula("body-site * log(age)", ["age", "body-site"])
    >>> [":".join(map(str, term)) for term in terms]
    ['body-site', 'log(age)', 'body-site:log(age)']
    """
    if not isinstance(formula, str):
        raise InputError(f"a formula must be a string, such as 'a + b', not {formula!r}")
    expression, variables = _substitute_variables(formula, list(column_names))
    exponent = math.prod(map(int, re.findall(r"\^(\d)", expression)))
    log_size = expression.count("*") * math.log(2) + exponent * math.log(len(variables) or 1)
    if log_size > math.log(_MAX_EXPANDED_TERMS):
        raise InputError(f"the formula {formula!r} has too many interactions; list those to test")

    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    try:
        parsed = DefaultFormulaParser(include_intercept=False).get_terms(expression).root
    except (FormulaicError, TypeError):  # the latter for an empty operand
        raise InputError(
            f"the formula {formula!r} has a misplaced operator or parenthesis, or lacks one"
        ) from None
    terms = [tuple(variables[int(factor.expr[1:])] for factor in term.factors) for term in parsed]
    if not terms:
        raise InputError(f"the formula {formula!r} has no terms")
    return sorted(terms, key=len)


def _substitute_variables(formula: str, column_names: list[str]) -> tuple[str, list[Variable]]:
    """``formula`` with ``v<index>`` for each variable. Anything but an operator is an error."""
    bare_names = sorted((name for name in column_names if re.search(r"\w", name)), key=len)
    column = "|".join(["`[^`]+`", *(rf"{re.escape(name)}(?![\w.])" for name in bare_names[::-1])])
    token = re.compile(
        rf"\s*(?:(?P<column>{column})(?!\()"
        rf"|(?P<transform>{'|'.join(_TRANSFORMS)})\(\s*(?P<argument>{column})\s*\)"
        r"|(?:\^|\*\*)\s*(?P<exponent>[1-9])(?!\s*(?:\^|\*\*))|(?P<operator>[-+*/:()]))"
    )
    text, position, tokens, variables = formula.strip().removeprefix("~"), 0, [], []
    while position < len(text):
        match = token.match(text, position)
        name = match and (match["column"] or match["argument"])
        name = name and name.strip("`")
        if match is None and text[position:].lstrip().startswith("Condition("):
            raise InputError(
                f"the formula {formula!r} has a Condition(); give its terms to dbRDA as "
                "condition= (--condition)"
            )
        if match is None or (name and name not in column_names):
            raise InputError(
                f"the formula {formula!r} has no known column or operator at "
                f"{text[position:].strip()!r}; the columns are {format_names(column_names, 20)}, "
                f"the operators + - * / : ^ ( ), and the transforms {', '.join(_TRANSFORMS)}"
            )
        if name:
            variables.append(Variable(name, match["transform"]))
            tokens.append(f"v{variables.index(variables[-1])}")
        else:
            tokens.append(match["operator"] or f"^{match['exponent']}")
            if match["exponent"] and tokens[-2:-1] != [")"]:
                raise InputError(
                    f"in the formula {formula!r}, ^ must follow a sum in parentheses, whose "
                    "interactions it adds; for the square of a column x, write square(x)"
                )
        position = match.end()
    # After a space, formulaic takes a parenthesis for a group and not for a call.
    return " ".join(tokens), variables


def get_column_names(data: Any) -> list[str]:
    if not hasattr(data, "keys") or getattr(data, "ndim", 2) != 2:
        raise InputError(
            "a formula needs data: a data frame or a dictionary of columns, not "
            f"{type(data).__name__}"
        )
    return list(map(str, data.keys()))


def get_column(data: Any, name: str) -> Any:
    names = get_column_names(data)
    if (count := names.count(name)) != 1:
        raise InputError(
            f"data has {count or 'no'} columns named {name!r}; it has {format_names(names, 20)}"
        )
    return data[list(data.keys())[names.index(name)]]


def build_terms(formula: str, data: Any, n: int, ids: Sequence[str] | None) -> list[Term]:
    """The terms of ``formula``. A factor has R's treatment contrasts where its margin is a term."""
    parsed = parse_formula(formula, get_column_names(data))
    variables = dict.fromkeys(variable for term in parsed for variable in term)
    encodings = {variable: _encode_variable(variable, data, n, ids) for variable in variables}
    terms: list[Term] = []
    margins: set[frozenset[Variable]] = {frozenset()}
    entry_count = 0
    for term in parsed:
        entry_count += n * math.prod(len(encodings[variable][0]) for variable in term)
        name = ":".join(map(str, term))
        if entry_count > _MAX_DESIGN_ENTRIES:
            raise TooLargeError(
                f"with the term {name!r}, the design has {entry_count // n:,} columns for {n:,} "
                "objects; use factors with fewer levels"
            )
        names, columns = [""], np.ones((n, 1))
        for variable in term:
            labels, values = encodings[variable]
            first = int(len(labels) > 1 and frozenset(term) - {variable} in margins)
            block = values[:, None] if len(labels) == 1 else build_indicators(values)[:, first:]
            names = [f"{left}:{right}" for right in labels[first:] for left in names]
            columns = (block[:, :, None] * columns[:, None]).reshape(n, -1)
        terms.append(Term(name, frozenset(term), [label[1:] for label in names], columns))
        margins.add(frozenset(term))
    return terms


def build_indicators(codes: np.ndarray) -> np.ndarray:
    """(n, levels) float64: 1 in the column of each object's code."""
    return (codes[:, None] == np.arange(codes.max() + 1)).astype(np.float64)


def _encode_variable(
    variable: Variable, data: Any, n: int, ids: Sequence[str] | None
) -> tuple[list[str], np.ndarray]:
    """One name and a covariate's values, or a name for each level and a factor's codes."""
    name = f"the column {variable.column!r}"
    labels = align_labels(get_column(data, variable.column), n, ids, name)
    values = None if variable.is_factor else as_numbers(labels, ids, name)
    if values is None:
        grouping = build_grouping(labels, ids, name, allow_fractions=True)
        if variable.transform in _NUMERIC_TRANSFORMS:
            levels = format_names(grouping.names, 3)
            raise InputError(f"{variable} needs numbers, but {name} holds the labels {levels}")
        names, values = [f"{variable}[{level}]" for level in grouping.names], grouping.codes
        if not variable.is_factor and isinstance(labels[0], _TIME_TYPES):
            raise InputError(
                f"{name} holds dates or durations; convert it to numbers for a covariate, or write "
                f"C({variable}) for a factor"
            )
        if len(names) == n:
            raise InputError(
                f"{name} has another label for each of the {n:,} objects, which leaves no residual "
                "degrees of freedom; if it is a covariate, convert it to numbers"
            )
    else:
        with np.errstate(all="ignore"):
            names = [str(variable)]
            values = _NUMERIC_TRANSFORMS.get(variable.transform or "", np.asarray)(values)
        if invalid := np.flatnonzero(~np.isfinite(values)).tolist():
            objects = format_names([ids[i] if ids else str(i) for i in invalid])
            raise InputError(f"{str(variable)!r} is not finite for the objects {objects}")
        values = values / (abs(values).max() or 1)
    if (values == values[0]).all():
        raise InputError(f"{name} is constant, so it explains nothing; remove it from the formula")
    return names, values
