"""What a function reads and changes, and its source text."""
