"""Links read another rank's transfer buffer. They move bytes, and know no cache."""
