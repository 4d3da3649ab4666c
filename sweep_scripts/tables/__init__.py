"""The tables and figures of the docs, from the packs in results/."""
