"""What watches a cell: its maps, and other calls that may be too large."""
