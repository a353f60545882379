"""Run a plan in chunks, keep each on disk, and join them into the result."""
