"""Scan every row's size, choose rows, and probe the function on them in a sealed child."""
