"""Helpers for Arrow tables, which know nothing of a call."""
