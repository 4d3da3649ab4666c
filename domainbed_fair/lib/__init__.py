"""Building blocks, one job a file."""
