"""Writes a run's facts as JSON lines, one file per rank, and replays them later."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from preflight.invariants.codec import decode, encode
from preflight.invariants.facts import RunEnd, Step
from preflight.invariants.judge import Judge, RankResult
from preflight.invariants.rank_states import RankStates
from preflight.model.errors import InputError
from preflight.model.stored import require_readable
from preflight.model.text import user_path

FORMAT_VERSION = 1
_RECORDS: dict[str, type] = {"step": Step, "gathering": RankStates, "ending": RunEnd}
_KEYS = {record: key for key, record in _RECORDS.items()}
_MAX_LINE_LENGTH = 2**28
_NOT_A_TRACE = "not a trace; save one with --trace FILE"


@dataclass(frozen=True)
class Header:
    format_version: int
    trace_of_rank: int
    world_size: int
    host: str


def path_of(path: str, rank: int) -> Path:
    return user_path(f"{path}.rank{rank}" if rank else path)


class TraceWriter:
    def __init__(self, path: str, rank: int, world_size: int, host: str) -> None:
        # Line by line, so that a job that is killed leaves all but its last step.
        self._file: TextIO = path_of(path, rank).open("w", encoding="utf-8", buffering=1)
        self._file.write(encode(Header(FORMAT_VERSION, rank, world_size, host)) + "\n")

    def write(self, record: Step | RankStates | RunEnd) -> None:
        self._file.write(encode({_KEYS[type(record)]: record}) + "\n")
        if isinstance(record, RunEnd):
            self._file.close()


def _encoding(file: io.BufferedReader) -> str:
    return json.detect_encoding(file.peek(4))


def _lines(path: Path) -> Iterator[tuple[int, object]]:
    """Yields each parsed line with its number, and drops a last line that was cut short."""
    complaint = _NOT_A_TRACE
    try:
        with path.open("rb") as raw, io.TextIOWrapper(raw, _encoding(raw), errors="replace") as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_LENGTH), ""), 1):
                try:
                    yield number, json.loads(line)
                    complaint = "not JSON"
                except (ValueError, RecursionError):
                    if line.strip() and line.endswith("\n"):
                        raise InputError(f"{path}:{number}: {complaint}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def replay(path: str, rank: int, judge: Judge, steps: int | None = None) -> tuple[RankResult, int]:
    """Judges one rank's trace, and returns its result and the number of ranks."""
    file = path_of(path, rank)
    lines = _lines(file)
    header = _header(next(lines, (0, None))[1], file)
    if rank and header.trace_of_rank != rank:
        raise InputError(f"{file}: this is the trace of rank {header.trace_of_rank}")
    ending = RunEnd("stopped", gaps=("The trace breaks off before the end of the run",))
    for number, line in lines:
        record = _record(line, f"{file}:{number}")
        if isinstance(record, Step | RankStates) and steps and record.number > steps:
            ending = RunEnd("stopped")
            break
        if isinstance(record, Step):
            judge.see(record)
        elif isinstance(record, RankStates) and record.shares:
            judge.compare(record)
        elif isinstance(record, RunEnd):
            ending = record
    return judge.finish(ending, header.trace_of_rank, header.host), header.world_size


def _header(line: object, file: Path) -> Header:
    # The version comes first: a later one may have other fields.
    if isinstance(line, dict) and "format_version" in line:
        require_readable(line["format_version"], FORMAT_VERSION, str(file))
    try:
        return decode(Header, line)
    except ValueError:
        raise InputError(f"{file}: {_NOT_A_TRACE}") from None


def _record(line: object, where: str) -> object:
    """Decodes one record. Returns None for a kind of record that only a later release knows."""
    if not isinstance(line, dict) or len(line) != 1:
        raise InputError(f"{where}: not a record of a trace")
    [(kind, data)] = line.items()
    try:
        return decode(_RECORDS[kind], data) if kind in _RECORDS else None
    except ValueError:
        raise InputError(f"{where}: a damaged {kind} record") from None
