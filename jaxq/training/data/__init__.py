"""Reading data sets: plain text, JSON Lines, CSV and Parquet."""
