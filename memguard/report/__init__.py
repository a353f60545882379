"""What the user reads: the report, as data, text and HTML."""
