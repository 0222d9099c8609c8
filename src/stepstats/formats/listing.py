"""The files at a path that the user gave: one file, a folder's, or those inside an archive."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from stepstats.errors import StepstatsError
from stepstats.formats import history, readers, runs
from stepstats.formats.codecs import archives, walk
from stepstats.formats.codecs.temporary import temporary_folder
from stepstats.formats.source import UnreadableError
from stepstats.trace import units
from stepstats.trace.run_log import ReadLog

# Inside a folder the name counts too, since a PyTorch checkpoint or a .npz is also a zip file.
ARCHIVE_NAME = re.compile(r".+\.(tar|tar\.gz|tgz|zip)", re.IGNORECASE)
# As in a zip file that holds a tar file from each host.
MAX_NESTING = 2
# How Python holds the bytes of a name that are not UTF-8. Polars and protobuf refuse them.
_NOT_UTF_8 = re.compile("[\ud800-\udfff]")


@dataclass
class Listing:
    path: Path
    files: list[Path] = field(default_factory=list)
    # The run's logs, which are not among `files`.
    logs: list[history.LogFile] = field(default_factory=list)
    # A file that was named by itself must be readable. Any other can be left out.
    is_one_file: bool = False
    warnings: list[str] = field(default_factory=list)
    # Each archive's path, by the temporary folder that has its content.
    archives: dict[Path, Path] = field(default_factory=dict)

    def shown(self, message: str) -> str:
        """With archives in place of temporary folders, and names that are not UTF-8 escaped."""
        for folder, archive in reversed(self.archives.items()):
            message = message.replace(str(folder), str(archive))
        return _NOT_UTF_8.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", message)

    def log_readers(self) -> dict[int, ReadLog]:
        """By rank. They work even after the listing's block has ended."""
        return {
            log.rank: history.reader(
                log, self.shown(str(log.path)), is_temporary=bool(self.archives)
            )
            for log in self.logs
        }


@contextmanager
def listed(path: Path) -> Iterator[Listing]:
    """The files of an archive last only as long as the block. Errors from it name the archive."""
    listing = Listing(path)
    with ExitStack() as stack:
        try:
            _fill(listing, stack)
            yield listing
        except StepstatsError as error:
            error.args = (listing.shown(str(error)),)
            raise


def _fill(listing: Listing, stack: ExitStack) -> None:
    path, warnings = listing.path, listing.warnings
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        raise StepstatsError(f"{path}: no such file or folder")
    if path.is_dir():
        files = walk.files_under(path, warnings)
        packed = _archives_to_read(files, warnings)
    elif archives.is_archive(readers.open_source(path)):
        files = packed = [path]
    elif log := history.log_at(path):
        listing.logs = [log]
        return
    else:
        listing.files, listing.is_one_file = [path], True
        return
    unpacker = archives.Unpacker(warnings)
    scratch = stack.enter_context(temporary_folder()) if packed else Path()
    for depth in range(MAX_NESTING):
        if not packed:
            break
        files = []
        for archive in packed:
            folder = scratch / str(len(listing.archives)) / archive.name
            listing.archives[folder] = archive
            try:
                unpacker.unpack(readers.open_source(archive), folder, is_nested=depth > 0)
            except UnreadableError as error:
                if len(packed) == 1:
                    raise
                warnings.append(f"left out {error}")
            else:
                files += walk.files_under(_top(folder), warnings)
        packed = _archives_to_read(files, warnings)
    logs = {file: history.log_at(file) for file in files if history.is_named_as_log(file)}
    warnings += [
        f"left out {file}: the log's first line is damaged, as when a spreadsheet has saved it"
        for file, log in logs.items()
        if not log and history.was_a_log(file)
    ]
    listing.files, listing.logs = runs.one_run_per_folder(
        [file for file in files if not logs.get(file)], list(filter(None, logs.values())), warnings
    )


def _top(folder: Path) -> Path:
    """The deepest folder that holds everything. The path to it may have hidden names."""
    while len(entries := list(folder.iterdir())) == 1 and entries[0].is_dir():
        folder = entries[0]
    return folder


def _archives_to_read(files: list[Path], warnings: list[str]) -> list[Path]:
    """An archive that lies beside traces is most often a copy of them, or a data set."""
    packed = [file for file in files if ARCHIVE_NAME.fullmatch(file.name) and _is_archive(file)]
    if not packed or not any(map(_is_trace, set(files).difference(packed))):
        return packed
    more = f" and {units.count(len(packed) - 1, 'more archive')}" if packed[1:] else ""
    warnings.append(f"left out {packed[0]}{more}: an archive beside traces is read only if named")
    return []


def _is_archive(file: Path) -> bool:
    try:
        return archives.is_archive(readers.open_source(file))
    except UnreadableError:
        return False


def _is_trace(file: Path) -> bool:
    if history.is_named_as_log(file) and history.log_at(file):
        return True
    try:
        return bool(readers.reader_of(readers.open_source(file)))
    except UnreadableError:
        return False
