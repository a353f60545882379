"""Chunks on disk, the keys under which they may be reused, and output folders."""
