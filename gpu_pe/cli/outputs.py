"""A command's output: its files, and the summary that it prints."""

import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from gpu_pe.atomic import check_outputs, stage_directory
from gpu_pe.cli.signals import clean_up_on_signal

POINT_FILES = "coordinates.tsv", "residuals.tsv"

type Columns = Mapping[str, Any]


class Summary(NamedTuple):
    """The same facts in two forms: ``text`` for a person, ``fields`` for ``--json``."""

    text: str
    fields: dict[str, Any]

    def extend(self, line: str, **fields: Any) -> "Summary":
        return Summary(f"{self.text}\n{line}", self.fields | fields)


class OutputFiles:
    """The files that a command will write, checked on construction, before the long work.

    Without ``--output`` nothing is written.
    """

    def __init__(
        self, args: Namespace, names: Sequence[str], directory: Path | None = None
    ) -> None:
        self.names, self._directory = list(names), directory or args.output
        self._input_paths = list_input_paths(args)
        check_outputs(self._directory, names, self._input_paths)

    @contextmanager
    def stage(self) -> Iterator[Callable[[str], Path]]:
        with clean_up_on_signal(), stage_directory(self._directory, self._input_paths) as get_path:
            yield get_path

    def write(self, *contents: Columns | Callable[[Path], object]) -> None:
        """For each of ``names``: a table's columns, or a function that writes to a path."""
        from gpu_pe.io.writers import write_table

        if self._directory is None:
            return
        with self.stage() as get_path:
            for name, content in zip(self.names, contents, strict=True):
                if callable(content):
                    content(get_path(name))
                else:
                    write_table(get_path(name), content)

    def extend_summary(self, summary: Summary, optional_names: Iterable[str] = ()) -> Summary:
        """Add the files written. Warn of ``optional_names`` that are stale, from an earlier run."""
        if (directory := self._directory) is None:
            return Summary(summary.text, summary.fields | {"files": []})
        location = "the current directory" if directory == Path() else directory
        unwritten = [name for name in optional_names if name not in self.names]
        if stale := [name for name in unwritten if (directory / name).exists()]:
            warnings.warn(
                f"{location} still holds {', '.join(stale)} from an earlier run, which may not "
                "match the new files",
                stacklevel=1,
            )
        return summary.extend(f"Wrote {', '.join(self.names)} in {location}.", files=self.names)


def list_input_paths(args: Namespace) -> list[Path]:
    """Every option of type ``Path`` but ``--output``, and the side files read with each."""
    from gpu_pe.io.id_files import list_id_files

    paths = []
    for name, path in vars(args).items():
        if isinstance(path, Path) and name != "output":
            id_files = *list_id_files(path.name), *list_id_files(path.stem)
            paths += [path, path / "model.npz", *(path.parent / file for file in id_files)]
    return paths


def build_point_tables(points: Any, residuals: Any) -> list[Columns]:
    """``POINT_FILES`` for an embedding or a projection. Objects without IDs are numbered from 0."""
    id_column = {"id": points.ids or range(len(residuals))}
    axes = dict(zip(points.axis_names, points.coordinates.T, strict=True))
    return [id_column | axes, id_column | {"residual": residuals}]
