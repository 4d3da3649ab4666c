"""Finished jobs on disk, and how they are read back. Nothing here imports torch."""
