"""The results of an eval run: the report (`model`), its `summary`, the release `gate`, and `rendering`."""
