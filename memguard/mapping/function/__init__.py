"""Find what a function reads and changes, and so whether it is pure."""
