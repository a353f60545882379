"""Keep chunks on disk, under the keys by which they may be reused, and write output folders."""
