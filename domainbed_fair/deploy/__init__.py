"""Model files: exporting one, and scoring new rows with it."""
