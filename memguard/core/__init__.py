"""These modules know nothing of any one feature: processes, the machine, Arrow, the store and source text."""
