"""Judging the scores or predictions of any model. Nothing here needs torch."""
