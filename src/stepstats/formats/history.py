"""A run's log, as `capture.log_format` describes it, to a RunLog."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from stepstats.capture import log_format
from stepstats.errors import StepstatsError
from stepstats.formats.source import CHUNK_BYTES, Source
from stepstats.messages._schema.details_pb2 import Details
from stepstats.trace import units
from stepstats.trace.run_log import LOG_COLUMNS, Ending, LoggedDevice, ReadLog, RunLog, Window
from stepstats.trace.schema import Int

_PREFIX = log_format.NOTE_PREFIX.encode()
_SPACES = b" \t\r"
_NS_IN = {"ms": 10**6, "us": 10**3}
# In nanoseconds this is 36 years. A larger figure is damage, and would overflow.
_LARGEST = 2**60
_IDENTITY = ("process", "launch", "launched_ns", "started_ns", "unit", "world_size")
# A shell reports a signal as this plus its number.
_SHELL_SIGNALS, _MAX_SIGNAL = 128, 64
_MALFORMED = (KeyError, TypeError, ValueError, OverflowError, pl.exceptions.PolarsError)

_Note = dict[str, Any]


class LogFile(NamedTuple):
    path: Path
    rank: int
    identity: Details.Run


def is_named_as_log(path: Path) -> bool:
    return fnmatch(path.name.removesuffix(".gz"), log_format.FILE_PATTERN)


def log_at(path: Path) -> LogFile | None:
    """Whose log this is, going by its first lines. None for any other file."""
    try:
        # Opening a named pipe would wait for ever.
        head = Source(path).head if path.is_file() else b""
        if not head.startswith(_PREFIX):
            return None
        start = json.loads(head[len(_PREFIX) : head.index(b"\n")])
        if "stepstats_log" not in start:
            return None
        for note in _of_type(log_format.notes_in(head), "rank"):
            start |= note
        identity = Details.Run(**{name: start.get(name) for name in _IDENTITY})
        return LogFile(path, int(start["rank"]), identity)
    except (OSError, StepstatsError, *_MALFORMED):
        return None


def was_a_log(path: Path) -> bool:
    """For a file that `log_at` does not know: whether it is a log with a damaged first line."""
    try:
        return path.is_file() and b"stepstats_log" in Source(path).head
    except (OSError, StepstatsError):
        return False


def reader(file: LogFile, shown: str, *, is_temporary: bool) -> ReadLog:
    """A long log is read only when it is needed, unless its file will be gone by then."""
    if is_temporary or file.path.stat().st_size <= CHUNK_BYTES:
        try:
            return partial(_parsed, file, shown, *_content(file.path, shown))
        except StepstatsError as error:
            return partial(_refuse, str(error))
    return partial(_read, file._replace(path=file.path.absolute()), shown)


def _refuse(message: str) -> RunLog:
    raise StepstatsError(message)


def _read(file: LogFile, shown: str) -> RunLog:
    return _parsed(file, shown, *_content(file.path, shown))


def _content(path: Path, shown: str) -> tuple[bool | None, bytes]:
    """Whether the job still runs is asked first. One that ends meanwhile has then said so."""
    try:
        return log_format.is_being_written(path), Source(path).read()
    except OSError as error:
        raise StepstatsError(f"{shown}: {error.strerror}") from error
    except StepstatsError as error:
        raise StepstatsError(str(error).replace(str(path), shown)) from error


def _parsed(file: LogFile, shown: str, is_live: bool | None, text: bytes) -> RunLog:
    try:
        # A last note that parses is whole, even if an editor has taken its newline.
        notes = log_format.notes_in(text if text.endswith(b"\n") else text + b"\n")
        if notes[0]["stepstats_log"] > log_format.VERSION:
            raise StepstatsError(f"{shown}: a later version of stepstats wrote this log; upgrade")
        steps, lost = _steps(b"".join(_rows(text)), file.identity.started_ns)
        damage = [f"{shown}: left out {units.count(lost, 'damaged line')}"] if lost else []
        return RunLog(
            rank=file.rank,
            world_size=file.identity.world_size,
            launch=file.identity.launch,
            queues_work=notes[0].get("runtime") == "jax",
            steps=steps,
            windows=_windows(notes, file.rank),
            devices=[
                LoggedDevice(int(note["step"]), str(note["device"]), _number(note, "memory_bytes"))
                for note in _of_type(notes, "device")
            ],
            ending=_ending(notes, is_live),
            warnings=[*damage, *_caps(notes)],
        )
    except (IndexError, *_MALFORMED) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise StepstatsError(f"{shown}: the log is damaged: {cause}") from error


def _rows(text: bytes) -> Iterator[memoryview]:
    """The complete lines that are no notes. A note may have been appended to a torn row."""
    view, start = memoryview(text), 0
    while True:
        note = text.find(_PREFIX, start)
        last_end = text.rfind(b"\n", start, len(text) if note < 0 else note)
        yield view[start : max(last_end + 1, start)]
        if note < 0 or not (start := text.find(b"\n", note) + 1):
            return


def _steps(rows: bytes, started_ns: int) -> tuple[pl.DataFrame, int]:
    """The steps, and the number of lines that gave none."""
    if not rows:
        return pl.DataFrame(schema=LOG_COLUMNS), 0
    # No field has white space of its own, and a number with any would be read as absent.
    if any(space in rows for space in _SPACES):
        rows = rows.translate(None, _SPACES)
    if b"\n\n" in rows:
        rows = re.sub(rb"\n+", b"\n", rows)
    names = rows[: rows.index(b"\n")].decode().split(",")
    ours = {name: _our_name(name) for name in names if _our_name(name) in LOG_COLUMNS}
    table = _table(rows, list(ours))

    def column(name: str) -> pl.Expr:
        values = pl.col(name)
        if name in log_format.CARRIED and table[name].count():
            values = values.forward_fill()
        if name in log_format.COUNTED:
            values = values.fill_null(0)
        return (values * _scale(name) if _scale(name) > 1 else values).alias(ours[name])

    steps = table.select(map(column, ours))
    is_sound = (pl.col("step") >= 0) & (pl.col("duration_ns") >= 0)
    if not steps.select(is_sound.all(ignore_nulls=False)).item():
        steps = steps.filter(is_sound)
    absent = {
        name: pl.lit(None, kind) for name, kind in LOG_COLUMNS.items() if name not in steps.columns
    }
    steps = steps.with_columns(**absent).with_columns(
        pl.col("end_ns") + started_ns,
        pl.col("kind").fill_null("other"),
        pl.col("disturbed").fill_null(0) != 0,
    )
    # A step that is tried again, or overlaps another, can be written out of turn.
    if not steps["step"].is_sorted():
        steps = steps.sort("step", maintain_order=True)
    return steps.select(list(LOG_COLUMNS)), len(table) - len(steps)


def _table(rows: bytes, names: list[str]) -> pl.DataFrame:
    """A row with a field that is neither empty nor a possible number has a null `step`."""
    read = partial(
        pl.read_csv,
        rows,
        columns=names,
        infer_schema=False,
        quote_char=None,
        truncate_ragged_lines=True,
        encoding="utf8" if rows.isascii() else "utf8-lossy",
    )
    limits = {name: _LARGEST // _scale(name) for name in names if name != "kind"}
    with suppress(pl.exceptions.ComputeError):
        table = read(schema_overrides=dict.fromkeys(limits, Int))
        ends = pl.concat([table.min(), table.max()])
        if all(ends[name].is_between(-most, most).all() for name, most in limits.items()):
            return table

    def number(name: str) -> pl.Expr:
        value = pl.col(name).cast(Int, strict=False)
        return pl.when(value.is_between(-limits[name], limits[name])).then(value)

    is_damaged = pl.any_horizontal(number(n).is_null() & pl.col(n).is_not_null() for n in limits)
    table = read().with_columns(step=pl.when(~is_damaged).then("step"))
    return table.with_columns(map(number, limits))


def _scale(name: str) -> int:
    return _NS_IN.get(name.rpartition("_")[2], 1)


def _our_name(name: str) -> str:
    stem, _, unit = name.rpartition("_")
    return f"{stem}_ns" if unit in _NS_IN else name


def _of_type(notes: list[_Note], wanted: str) -> list[_Note]:
    return [note for note in notes if note.get("note") == wanted]


def _number(note: _Note, key: str) -> int | None:
    return None if note.get(key) is None else int(note[key])


def _windows(notes: list[_Note], rank: int) -> list[Window]:
    """Some runtimes save each step by itself, and such steps in a row are one window."""
    windows: list[Window] = []
    for note in _of_type(notes, "window"):
        reason, first, last = str(note["reason"]), int(note["first_step"]), int(note["last_step"])
        if windows and (windows[-1]["reason"], windows[-1]["last_step"]) == (reason, first - 1):
            windows[-1]["last_step"] = last
        else:
            windows.append({"rank": rank, "reason": reason, "first_step": first, "last_step": last})
    return windows


def _caps(notes: list[_Note]) -> list[str]:
    return [
        f"from step {note['step']}, the trigger '{note['reason']}' opened no more windows, as it "
        f"had reached the cap of {note['windows']}"
        for note in _of_type(notes, "capped")
    ]


def _ending(notes: list[_Note], is_live: bool | None) -> Ending:
    last = {note.get("note"): note for note in notes}
    ending = Ending(state="unknown", cause=None, signal=None, status=None, out_of_memory=None)
    if note := last.get("exit"):
        ending["cause"], ending["signal"] = note.get("error"), _number(note, "signal")
        ending["out_of_memory"] = bool(note.get("out_of_memory"))
        ending["state"] = "failed" if ending["cause"] or ending["signal"] else "exited"
    elif note := last.get("stopped"):
        ending["state"], ending["cause"] = "stopped", note.get("cause")
    elif is_live:
        ending["state"] = "running"
    elif note := last.get("command_ended"):
        status, kills = int(note["status"]), _number(note, "oom_kills")
        signal = -status if status < 0 else status - _SHELL_SIGNALS
        ending["status"], ending["signal"] = status, signal if 0 < signal <= _MAX_SIGNAL else None
        ending["out_of_memory"] = None if kills is None else kills > 0
        # A job can leave by `os._exit(0)`, and then it has no time for a note.
        ending["state"] = "no_exit" if status or kills else "exited"
    elif is_live is not None:
        ending["state"] = "no_exit"
    return ending
