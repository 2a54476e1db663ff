"""One read-only look at every job on every cluster."""
