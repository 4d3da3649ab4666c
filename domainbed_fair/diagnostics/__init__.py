"""What `describe` and `benchmark` measure. Nothing that is reported is trained here."""
