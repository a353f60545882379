"""Frozen data that passes between the stages."""
