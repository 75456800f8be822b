"""pandas' frames, as Arrow tables.

Arrow's conversion changes some frames, in ways that depend on the versions of both libraries. The
common changes are undone by *notes* in the metadata of the schema and its fields. To find the
others, the writer reads its bytes back and compares.
"""

from __future__ import annotations

import contextlib
import json
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from towline._formats import tables
from towline._formats.encoded import FRAME, Encoded
from towline.errors import InvalidArgumentError

_NOTES = b"towline"

_CONVERSION_ERRORS = pa.ArrowException, TypeError, ValueError, OverflowError, LookupError

# pandas tells Arrow of its types for periods and intervals only when it first converts one.
pa.array(pd.array([], dtype="period[D]"))


def write(frame: Any) -> Encoded:
    if type(frame) is not pd.DataFrame:
        raise TypeError(
            f"a {type(frame).__name__} would arrive as a plain DataFrame; convert it to one, or "
            "call towline.register_codec"
        )
    try:
        encoded = tables.write(_with_notes(pa.Table.from_pandas(frame, nthreads=1), frame))
        table = pa.ipc.open_stream(encoded.data).read_all()
        change = _change(frame, _to_frame(table, split_blocks=True))
    except MemoryError:
        raise
    except _CONVERSION_ERRORS as error:
        cause = "; ".join(map(str, error.args))
        raise TypeError(f"Arrow cannot hold this DataFrame: {cause:.400}") from None
    if change:
        raise TypeError(f"Arrow would change this DataFrame: {change}")
    return encoded._replace(form=FRAME)


def read(kind: type, data: bytes) -> Any:
    """The frame is writable."""
    table = tables.read(kind, data)
    try:
        frame = _to_frame(table, split_blocks=False)
    except MemoryError:
        raise
    except _CONVERSION_ERRORS as error:
        raise InvalidArgumentError(f"the table makes no DataFrame: {error!r}") from None
    # Arrow has copied the others.
    for place, dtype in enumerate(frame.dtypes):
        if not isinstance(dtype, np.dtype):
            frame.isetitem(place, frame.iloc[:, place].array.copy())
    return frame


def _with_notes(table: Any, frame: Any) -> Any:
    """A column's note goes wherever that does, if somebody edits the table."""
    fields = list(table.schema)
    for place, dtype in enumerate(frame.dtypes):
        if dtype == np.dtype(object):
            cells = frame.iloc[:, place].to_numpy()
            gaps = cells[pd.isna(cells)]
            has_nan = len(gaps) > 0 and isinstance(gaps[0], float)
            note = {"nan": has_nan, "arrays": np.ndarray in set(map(type, cells))}
            fields[place] = fields[place].with_metadata({_NOTES: json.dumps(note)})
    notes = {_NOTES: json.dumps({"freq": getattr(frame.index, "freqstr", None)})}
    schema = pa.schema(fields, table.schema.metadata | notes)
    return pa.Table.from_arrays(table.columns, schema=schema) if fields else table


def _to_frame(table: Any, split_blocks: bool) -> Any:
    frame = table.to_pandas(split_blocks=split_blocks, use_threads=False)
    levels = (table.schema.pandas_metadata or {}).get("index_columns", ())
    columns = [
        pair for pair in zip(table.schema, table.columns, strict=True) if pair[0].name not in levels
    ]
    for place, (field, column) in enumerate(columns):
        if note := _note_of(field):
            cells = _to_objects(column, note["arrays"])
            if note["nan"]:
                cells[pd.isna(cells)] = np.nan
            frame.isetitem(place, pd.Series(cells, index=frame.index, dtype=object, copy=False))
    freq = _note_of(table.schema).get("freq")
    if freq and isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex):
        with contextlib.suppress(ValueError):  # Rows have been left out since.
            frame.index = type(frame.index)(frame.index, freq=freq)
    return frame


def _note_of(part: Any) -> Any:
    return json.loads((part.metadata or {}).get(_NOTES, "{}"))


def _to_objects(column: Any, has_arrays: bool) -> Any:
    if pa.types.is_string(column.type):
        return column.to_numpy().copy()
    if has_arrays:
        cells = [None if cell is None else cell.copy() for cell in column.to_numpy()]
    else:
        cells = column.to_pylist()
    return np.fromiter(cells, object, len(cells))


def _change(sent: Any, back: Any) -> str:
    """What differs first, and the remedy. Or ""."""
    if not _same_labels(sent.columns, back.columns):
        return "the names of its columns; make them all str"
    if not _same_labels(sent.index, back.index):
        return "its index; call reset_index()"
    if getattr(sent.index, "freq", None) != getattr(back.index, "freq", None):
        return "the frequency of its index; set that to None"
    if not _same(sent.attrs, back.attrs) or sent.flags != back.flags:
        return "its attrs or flags; clear them"
    for place, (was, now) in enumerate(zip(sent.dtypes, back.dtypes, strict=True)):
        name = sent.columns[place]
        if not _same_dtype(was, now):
            return f"the column {name!r} of dtype {was!r} would be {now!r}; convert it"
        is_exact = isinstance(was, np.dtype) and was.kind in "biuf"
        if not is_exact and not _same_column(sent.iloc[:, place], back.iloc[:, place]):
            return f"the values in the column {name!r}; give them one type, and one kind of gap"
    return ""


def _same_labels(sent: Any, back: Any) -> bool:
    if list(sent.names) != list(back.names) or len(sent) != len(back):
        return False
    if isinstance(sent, pd.MultiIndex) != isinstance(back, pd.MultiIndex):
        return False
    if isinstance(sent, pd.MultiIndex):
        levels = range(sent.nlevels)
        return all(_same_labels(sent.get_level_values(n), back.get_level_values(n)) for n in levels)
    if not len(sent):
        return True
    # pandas has several dtypes for text, and Arrow gives labels the default one.
    are_text = sent.inferred_type == back.inferred_type == "string"
    if are_text:
        return bool(sent.astype(object).equals(back.astype(object)))
    return _same_dtype(sent.dtype, back.dtype) and _same_column(sent, back)


def _same_dtype(sent: Any, back: Any) -> bool:
    if isinstance(sent, pd.CategoricalDtype) and isinstance(back, pd.CategoricalDtype):
        categories = (dtype.categories.rename(None) for dtype in (sent, back))
        return sent.ordered == back.ordered and _same_labels(*categories)
    return type(sent) is type(back) and bool(sent == back)


def _same_column(sent: Any, back: Any) -> bool:
    if isinstance(sent.dtype, pd.CategoricalDtype):
        return bool(np.array_equal(sent.array.codes, back.array.codes))
    if sent.dtype != np.dtype(object):
        return bool(sent.array.equals(back.array))
    was, now = sent.tolist(), back.tolist()
    return bool(was == now) if {str, type(None)}.issuperset(map(type, was)) else _same(was, now)


def _same(sent: Any, back: Any) -> bool:
    """Equal, and of the same types throughout."""
    if type(sent) is not type(back):
        return False
    if isinstance(sent, dict):
        return sent.keys() == back.keys() and all(_same(sent[key], back[key]) for key in sent)
    if isinstance(sent, np.ndarray):
        if (sent.dtype, sent.shape) != (back.dtype, back.shape):
            return False
        if not sent.dtype.hasobject:
            return bool(sent.tobytes() == back.tobytes())
    if isinstance(sent, list | np.ndarray):
        return len(sent) == len(back) and all(map(_same, sent, back))
    if getattr(sent, "tzinfo", None) and sent.utcoffset() != back.utcoffset():
        return False
    return bool(sent == back or (sent != sent and back != back))
