"""Carry a few small measurements out to a job that is too large to try."""
