"""How weights and multipliers are stepped, saved and restored."""
