"""Turn files and Python objects into a Dataset on disk."""
