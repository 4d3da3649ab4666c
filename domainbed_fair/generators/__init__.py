"""First-stage models: trained once on the source training rows, cached, then frozen."""
