"""A NumPy array of distances that carries the IDs of its rows and columns."""

from collections.abc import Callable
from numbers import Integral
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpu_pe.sources.indexing import ALL

type AxisIds = tuple[tuple[str, ...] | None, ...]

# The functions that write to their first parameter, and its name.
_WRITING_FUNCTIONS = {
    np.copyto: "dst",
    np.put: "a",
    np.putmask: "a",
    np.place: "arr",
    np.put_along_axis: "arr",
}


def _wrap_preserving_ids(method: Callable[..., Any]) -> Any:
    def call_method(self: "LabeledArray", *args: Any, **kwargs: Any) -> Any:
        return _set_ids(method(self, *args, **kwargs), self.axis_ids)

    return call_method


def _wrap_invalidating_ids(method: Callable[..., Any]) -> Any:
    def call_method(self: "LabeledArray", *args: Any, **kwargs: Any) -> Any:
        _invalidate_ids(self)
        return method(self, *args, **kwargs)

    return call_method


class LabeledArray(np.ndarray):
    """The result of ``pairwise_distances`` for objects with IDs. It is indexed by position.

    IDs follow row and column selection, transposition, copies, pickling, and elementwise
    operations with scalars or with the same IDs. Any other result has none. A write that may
    reorder entries removes them from every view of the buffer.
    """

    _axis_ids: AxisIds | None = None
    _buffer: SimpleNamespace

    def __array_finalize__(self, parent: Any) -> None:
        is_view = isinstance(parent, LabeledArray) and np.may_share_memory(self, parent)
        self._buffer = parent._buffer if is_view else SimpleNamespace(is_ordered=True)

    @property
    def axis_ids(self) -> AxisIds | None:
        """For each axis, its IDs or None. None if the array has no valid IDs."""
        ids = self._axis_ids
        if ids is None or not self._buffer.is_ordered or len(ids) != self.ndim:
            return None
        axes = zip(ids, self.shape, strict=True)
        return ids if all(axis is None or len(axis) == n for axis, n in axes) else None

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return attach_ids, (np.asarray(self), self.axis_ids)

    def __getitem__(self, key: Any) -> Any:
        result = super().__getitem__(key)
        if isinstance(result, LabeledArray) and (ids := self.axis_ids):
            result._axis_ids = _select_ids(ids, key)
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        ids = get_attached_ids(value)
        if np.ndim(value) and (ids is None or ids != get_attached_ids(self[key])):
            _invalidate_ids(self)
        super().__setitem__(key, value)

    def transpose(self, *axes: Any) -> Any:
        result, ids = super().transpose(*axes), self.axis_ids
        order = np.empty(range(self.ndim)).transpose(*axes).shape
        return _set_ids(result, ids and tuple(ids[axis] for axis in order))

    def round(self, decimals: Any = 0, out: Any = None) -> Any:
        if out is not None:
            return super().round(decimals, out)
        return attach_ids(np.asarray(self).round(decimals), self.axis_ids)

    def take(self, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
        _invalidate_ids(out)
        return np.asarray(self).take(indices, axis, out, mode)

    @property
    def T(self) -> Any:
        return self.transpose()

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        operand_ids = {get_attached_ids(operand) for operand in inputs if np.ndim(operand)}
        is_elementwise = method == "__call__" and ufunc.signature is None
        ids = operand_ids.pop() if is_elementwise and len(operand_ids) == 1 else None
        outputs = kwargs.get("out", ())
        for target in inputs[:1] if method == "at" else outputs:
            if ids is None or ids != get_attached_ids(target):
                _invalidate_ids(target)
        options = {name: _strip_ids(value) for name, value in kwargs.items()}
        result = getattr(ufunc, method)(*_strip_ids(inputs), **options)
        if len(outputs) == 1:
            return outputs[0]
        return attach_ids(result, ids) if type(result) is np.ndarray else result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = _WRITING_FUNCTIONS.get(function)
        _invalidate_ids(args[0] if name and args else kwargs.get(name or "out"))
        return super().__array_function__(function, types, args, kwargs)

    copy = _wrap_preserving_ids(np.ndarray.copy)
    astype = _wrap_preserving_ids(np.ndarray.astype)
    __copy__ = _wrap_preserving_ids(np.ndarray.__copy__)
    __deepcopy__ = _wrap_preserving_ids(np.ndarray.__deepcopy__)
    sort = _wrap_invalidating_ids(np.ndarray.sort)
    partition = _wrap_invalidating_ids(np.ndarray.partition)
    put = _wrap_invalidating_ids(np.ndarray.put)


def attach_ids(values: np.ndarray, axis_ids: AxisIds | None) -> np.ndarray:
    """A view of ``values`` with these IDs, or ``values`` itself if no axis has any."""
    return _set_ids(values.view(LabeledArray), axis_ids) if axis_ids and any(axis_ids) else values


def get_attached_ids(values: Any) -> AxisIds | None:
    return values.axis_ids if isinstance(values, LabeledArray) else None


def _set_ids(values: Any, axis_ids: AxisIds | None) -> Any:
    if isinstance(values, LabeledArray):
        values._axis_ids = axis_ids
    return values


def _invalidate_ids(values: Any) -> None:
    if isinstance(values, LabeledArray):
        values._buffer.is_ordered = False


def _strip_ids(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_strip_ids, value))
    return np.asarray(value) if isinstance(value, LabeledArray) else value


def _select_ids(axis_ids: AxisIds, key: Any) -> AxisIds | None:
    """The IDs of ``array[key]``, if ``key`` selects along each axis independently."""
    keys = list(key) if isinstance(key, tuple) else [key]
    if keys and keys[-1] is Ellipsis:
        keys.pop()
    shapes = [np.shape(key) for key in keys if not isinstance(key, slice) and not _is_integer(key)]
    is_outer = len(shapes) == 2 and shapes[0][1:] == (1,) and shapes[1][:-1] in ((), (1,))
    if not all(shapes) or not (is_outer or [len(shape) for shape in shapes] in ([], [1])):
        return None
    keys += [ALL] * (len(axis_ids) - len(keys))
    selected: list[tuple[str, ...] | None] = []
    for ids, key in zip(axis_ids, keys, strict=True):
        if _is_integer(key):
            continue
        if ids is None or isinstance(key, slice):
            selected.append(ids and ids[key])
        else:
            names = tuple(np.array(ids, object)[key].ravel())
            selected.append(names if len(set(names)) == len(names) else None)
    return tuple(selected)


def _is_integer(key: Any) -> bool:
    return isinstance(key, Integral) and not isinstance(key, bool)
