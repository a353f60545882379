"""These modules work on Arrow tables, and know nothing of a call."""
