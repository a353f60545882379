"""Make the report that the user reads, as data, text and HTML."""
