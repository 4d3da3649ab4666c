"""Correcting a scorer's decisions so that they hold a fairness level. Nothing here needs torch."""
