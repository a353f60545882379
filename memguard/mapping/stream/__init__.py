"""A stream is read one segment at a time. Each is mapped as a small Dataset, and then deleted."""
