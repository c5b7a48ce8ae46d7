"""Read ranges of files, read text and JSON, and replace files atomically."""
