"""Forecast, tune and run a `map`. `pipeline.py` has the whole way of a call."""
