"""One module per file format. A reader only maps the file's columns to arrays, and returns a `RawDataset`."""
