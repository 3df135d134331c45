"""What the binary containers share: optional libraries, their errors, and QIIME 2 archives."""

import importlib
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from gpu_pe.atomic import PathLike
from gpu_pe.errors import InputError
from gpu_pe.io.options import Options
from gpu_pe.io.text import File, open_input

TABLE_PAYLOADS = "feature-table.biom", "distance-matrix.tsv"
_ARTIFACT_MEMBER = re.compile(r"[0-9a-f-]{36}/data/(.+)")


def import_library(name: str, path: PathLike) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"{path}: this format needs {name}, which is not installed") from None


@contextmanager
def convert_library_errors(path: Path, format_name: str) -> Iterator[None]:
    """The errors that a library raises for malformed content become one that names the file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (
        AttributeError,
        LookupError,
        OverflowError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(f"{path}: it is not valid {format_name} ({error})") from None


class _Payload(File):
    """An extracted member of an archive. Errors name the archive."""

    def __init__(self, extracted_path: Path, archive: File) -> None:
        self._extracted_path = extracted_path
        super().__init__(extracted_path, archive.options)
        self.path, self.is_mappable = archive.path, False

    def _open_raw(self) -> IO[bytes]:
        return self._extracted_path.open("rb")


@contextmanager
def open_payload(
    path: PathLike, options: Options, payload_names: tuple[str, ...] = TABLE_PAYLOADS
) -> Iterator[File]:
    """The file or, if it is a .qza archive, its data file, which must be in ``payload_names``."""
    with open_input(path, options) as file:
        matches = filter(None, map(_ARTIFACT_MEMBER.fullmatch, file.member_sizes))
        if not (members := {match[1]: match[0] for match in matches}):
            yield file
            return
        name = next((name for name in payload_names if name in members), None)
        if name is None:
            raise file.make_error(
                f"this QIIME 2 archive contains {min(members)}, not {' or '.join(payload_names)}"
            )
        file.check_expansion(file.member_sizes[members[name]])
        with TemporaryDirectory() as directory:
            extracted_path = Path(directory, name)
            with (
                file.open() as (stream, _),
                convert_library_errors(file.path, "ZIP"),
                zipfile.ZipFile(stream) as archive,
                archive.open(members[name]) as member,
                extracted_path.open("wb") as output,
            ):
                shutil.copyfileobj(member, output)
            yield _Payload(extracted_path, file)
