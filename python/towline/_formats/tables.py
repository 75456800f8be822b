"""Arrow's tables, as IPC streams."""

from __future__ import annotations

import io
from typing import Any

import pyarrow as pa

from towline._formats.encoded import ARROW_TYPE, Encoded
from towline.errors import InvalidArgumentError

if int(pa.__version__.partition(".")[0]) < 15:
    raise ImportError(f"pyarrow {pa.__version__} may unpickle what it reads; install 15 or later")


def write(table: Any) -> Encoded:
    file = io.BytesIO()
    with pa.ipc.new_stream(file, table.schema) as writer:
        if table.num_rows:
            writer.write_table(table)
        else:  # It would write no batch, and so no dictionaries.
            arrays = [column.combine_chunks() for column in table.columns]
            writer.write_batch(pa.RecordBatch.from_arrays(arrays, schema=table.schema))
    return Encoded(ARROW_TYPE, file.getvalue())


def read(_kind: type, data: bytes) -> Any:
    """The table refers to `data`, and is no copy."""
    try:
        table = pa.ipc.open_stream(data).read_all()
        table.validate(full=True)  # Arrow trusts offsets, and would crash on a wrong one.
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise InvalidArgumentError(f"expected a table in an Arrow IPC stream: {error}") from None
    return table
