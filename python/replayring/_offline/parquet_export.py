"""Rewrites an export as Parquet. `replayring export` runs this module, and publishes the result."""

import json
import sys
from typing import Any

import numpy as np

from .convert import lacking_packages
from .exported import Exported
from .rows import DEFINITION

_GROUP_VALUES = 2 << 20  # in a row group


def write(source: str, target: str, progress: bool) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from tqdm import tqdm

    from .arrow import to_column

    table = Exported(source)

    def group(rows: Any) -> Any:
        taken = table.take(table.names, rows)
        return pa.table({name: to_column(value, table.is_text(name)) for name, value in taken.items()})

    schema = group(np.arange(0)).schema.with_metadata({DEFINITION: json.dumps(table.definition)})
    with (
        open(target, "wb") as file,
        pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer,
        tqdm(desc="writing", total=table.rows, unit=" rows", disable=not progress) as bar,
    ):
        for rows in table.split(np.arange(table.rows), _GROUP_VALUES):
            writer.write_table(group(rows))
            bar.update(len(rows))


def main() -> None:
    """Takes the arguments and gives the answer that `convert.main` does."""
    source, target, options = sys.argv[-3:]
    refusal = ""
    try:
        write(source, target, json.loads(options)["progress"])
    except ImportError as error:
        refusal = str(lacking_packages("parquet", error))
    except OSError as error:
        refusal = f"cannot write it: {error}"
    print(json.dumps({"refusal": refusal}))


if __name__ == "__main__":
    main()
