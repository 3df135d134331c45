"""The input of every command that takes distances, or objects and a metric."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpu_pe.cli.options import connect_scheduler, format_flag, get_backend_request
from gpu_pe.cli.outputs import Summary
from gpu_pe.errors import InputError

if TYPE_CHECKING:
    from gpu_pe.sources.input import Input, Job

_SINGLE_MATRIX_OPTIONS = (
    *("dry_run", "scheduler", "memory", "similarities", "metadata", "color"),
    *("center", "correction", "landmarks", "ordination", "report", "figure"),
)


class Dataset:
    """The objects that a command works on.

    Attributes
    ----------
    data
        The matrix, the stack of matrices or the raw objects, after ``--where`` and
        ``--drop-missing``.
    metadata : Metadata
    """

    def __init__(self, args: Namespace, client: Any) -> None:
        from gpu_pe.cli import reading
        from gpu_pe.cli.metadata import Metadata

        if getattr(args, "new", None) and args.similarities:
            raise InputError("--new takes distances, so it cannot be used with --similarities")
        self._args, self._client, self._metric = args, client, reading.resolve_metric_option(args)
        path = getattr(args, "metadata", None)
        table = path and reading.read_metadata(path, args)
        if self._metric is None:
            data: Any = reading.read_matrix(args.file, args)
        else:
            data = reading.load_objects(args.file, self._metric, args)
        self.is_stack = self._metric is None and data.values.ndim == 3
        for name in _SINGLE_MATRIX_OPTIONS if self.is_stack else ():
            if (value := getattr(args, name, None)) is not None and value is not False:
                raise InputError(
                    f"{format_flag(name)} is for a single matrix, but {args.file} holds a stack"
                )
        self.metadata = Metadata(table, data, args)
        self.data = self.metadata.data

    @cached_property
    def input(self) -> "Input":
        from gpu_pe.sources.input import Input

        return Input(
            self.data,
            metric=self._metric or "precomputed",
            squared=self._args.squared,
            similarities=self._args.similarities,
            backend=get_backend_request(self._args),
            memory=self._args.memory,
            client=self._client,
        )

    def summarize(self, text: str, fields: dict[str, Any]) -> Summary:
        """A summary that also counts the objects left out, if a selection was requested."""
        summary, count = Summary(text, fields), self.metadata.excluded_count
        if count is None:
            return summary
        line = f"Objects left out: {count:,} of {count + len(self.data):,}."
        return summary.extend(line, left_out=count)

    def summarize_plan(self, job: "Job") -> Summary:
        """The output of ``--dry-run``."""
        plan = self.input.plan(job)
        return self.summarize(str(plan), plan.to_dict())


@contextmanager
def open_dataset(args: Namespace) -> Iterator[Dataset]:
    """A cluster stays connected until the block ends."""
    with connect_scheduler(args) as client:
        yield Dataset(args, client)
