"""Rows in memory: their splits, their encoding, and batches of them."""
