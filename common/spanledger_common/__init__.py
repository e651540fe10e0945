"""Infrastructure that the other packages share: errors, files, SQLite, format versions, retry, workers."""
