"""Tables (CSV, Parquet, DataFrames) as examples. These modules load only when one is read."""

from refimpl.extras import require

require("pyarrow", "tables")
