"""Streams the objects of a JSON Lines file or of a JSON array."""

import contextlib
import json
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson

from bigbird_ckpt.data.formats import text_files
from bigbird_ckpt.data.records import Reading, Record

MAX_DEPTH = 100

Fields = list[tuple[str, Any]]  # not a dict, which would silently drop a repeated key
Event = tuple[int, int, str, Any]

_PARSER = ijson.get_backend("python")  # the compiled ones turn half a surrogate pair into "?"
_BLANK = " \t\n\r\x1a"


def read_json(path: Path, reading: Reading) -> Iterator[Record]:
    """Yields the objects of an array, or those that follow each other, as on lines."""
    pieces = text_files.read_pieces(path, reading)
    first = next((piece.strip(_BLANK) for _, piece in pieces if piece.strip(_BLANK)), "")
    is_lines = first[:1] == "{" and (first[-1] == "}" or not path.name.lower().endswith(".json"))
    if is_lines and len(first) > 1:
        return _read_lines(path, reading)
    return _read_stream(path, reading, _events(path, reading))


def read_wrapped(path: Path, reading: Reading, key: str) -> Iterator[Record] | None:
    """Streams the array that a file's first object has under `key`; None if it has none."""
    events, depth, last_key = _events(path, reading), 0, None

    def inside(opening: Event) -> Iterator[Event]:
        yield opening
        open_arrays = 1
        for event in events:
            open_arrays += (event[2] == "start_array") - (event[2] == "end_array")
            if not open_arrays:
                break
            yield event
        if any(_after_object(events)):
            raise ValueError(f"{path} has further objects after the first; keep one in a file.")

    for event in events:
        _, _, event_name, value = event
        if depth == 1 and event_name == "start_array" and last_key == key:
            return _read_stream(path, reading, inside(event))
        last_key = value if event_name == "map_key" else None
        depth += event_name.startswith("start_") - event_name.startswith("end_")
        if not depth or (depth == 1 and event_name == "start_array"):
            break
    return None


def _after_object(events: Iterator[Event]) -> Iterator[Event]:
    """Skips the rest of the object that `events` is in."""
    depth = 1
    for _, _, event_name, _ in events:
        if not (depth := depth + event_name.startswith("start_") - event_name.startswith("end_")):
            break
    return events


def _too_deep(place: str) -> ValueError:
    return ValueError(f"{place}: nested more than {MAX_DEPTH} levels deep; flatten it.")


def _no_object(place: str, parsed: object) -> ValueError:
    return ValueError(f"{place}: expected a JSON object, but found {reprlib.repr(parsed)}.")


def _read_lines(path: Path, reading: Reading) -> Iterator[Record]:
    objects: list[Fields] = []  # of one line; the outermost ends last

    def noted(fields: Fields) -> dict[str, Any]:
        objects[:] = [fields]
        return dict(fields)

    decoder = json.JSONDecoder(object_pairs_hook=noted, strict=False)
    for number, line in text_files.read_lines(path, reading):
        place = f"{path}, line {number}"
        while line := line.strip(_BLANK + "\ufeff"):  # joined files may share a line
            if not line.startswith("{"):
                raise _no_object(place, line)
            try:
                value, end = decoder.raw_decode(line)
            except RecursionError as error:
                raise _too_deep(place) from error
            except ValueError as error:
                raise ValueError(f"{place}: this is not JSON ({error}); repair it.") from error
            if _depth(value) > MAX_DEPTH:
                raise _too_deep(place)
            yield reading.record(objects[0], place)
            line = line[end:]


def _depth(value: object) -> int:
    level, depth = [value], 0
    while nested := [x for x in level if isinstance(x, dict | list)]:
        depth += 1
        level = [
            x for outer in nested for x in (outer.values() if isinstance(outer, dict) else outer)
        ]
    return depth


def _events(path: Path, reading: Reading) -> Iterator[Event]:
    """Yields each of ijson's events after its line and the characters read so far."""
    events, number, size, quiet = ijson.sendable_list(), 1, 0, 0
    parser = _PARSER.basic_parse_coro(events, multiple_values=True, use_float=True)
    has_content = False
    try:
        for number, piece in text_files.read_pieces(path, reading):
            size, quiet = size + len(piece), quiet + len(piece.strip())
            parser.send(piece.removesuffix("\x1a").encode() or b" ")
            if quiet > text_files.MAX_RECORD_LENGTH and not events:
                raise text_files.too_long(f"{path}, line {number}")
            has_content, quiet = has_content or quiet > 0, quiet * (not events)
            yield from ((number, size - len(piece), event, value) for event, value in events)
            events.clear()
        if has_content:
            parser.close()
    except (ijson.JSONError, json.JSONDecodeError) as error:
        cause = " ".join(str(error).split())[:80]
        raise ValueError(
            f"{path}, line {number}: this is not JSON ({cause}); repair it."
        ) from error
    finally:
        with contextlib.suppress(ijson.JSONError):  # a parser that is left early complains
            parser.close()


def _read_stream(path: Path, reading: Reading, events: Iterator[Event]) -> Iterator[Record]:
    depth = start = count = 0  # the depth is that within a record
    fields: list[tuple[str, ijson.ObjectBuilder]] = []
    is_array, place = False, ""
    for number, size, event, value in events:
        if depth == 0:
            if event == ("end_array" if is_array else "start_array"):
                is_array = not is_array
                continue
            count += 1
            place, start, fields = f"{path}, line {number}" + f", item {count}" * is_array, size, []
            if event != "start_map":
                raise _no_object(place, [] if event == "start_array" else value)
        depth -= event.startswith("end_")
        if depth == 1 and event == "map_key":
            fields.append((value, ijson.ObjectBuilder()))
        elif depth:
            fields[-1][1].event(event, value)
        elif event == "end_map":
            yield reading.record([(key, builder.value) for key, builder in fields], place)
        depth += event.startswith("start_")
        if depth > MAX_DEPTH:
            raise _too_deep(place)
        if max(size - start, len(value) if event == "string" else 0) > text_files.MAX_RECORD_LENGTH:
            raise text_files.too_long(place.partition(", item ")[0])
