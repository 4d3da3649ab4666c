"""Planning many jobs, and running them in their folders."""
