"""The errors that a caller can act on. The command prints them without a traceback."""

from numbers import Integral
from typing import Any


class InputError(ValueError):
    """The data or an option is wrong. The message names the cause and the position."""


class TooLargeError(InputError):
    """The job cannot fit in memory. The message gives its size and a remediation."""


class BackendError(ValueError):
    """The backend that was requested cannot run here."""


class ConvergenceError(ValueError):
    """A solver did not reach its tolerance. No partial result is returned."""


def check_count(value: Any, name: str, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)
