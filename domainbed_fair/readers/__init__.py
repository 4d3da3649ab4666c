"""Readers that turn files, as their publishers ship them, into `Samples`."""
