"""Reading tables as people save them: JSON Lines, JSON, CSV, TSV, Parquet, xlsx and plain text."""
