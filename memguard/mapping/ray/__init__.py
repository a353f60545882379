"""Run a map on a Ray cluster."""
