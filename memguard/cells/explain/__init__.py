"""Explain an out-of-memory error, in RAM or on a GPU, and offer a cell that works.

    the live frames -> Scene (what ran, who holds the memory) -> a rule's Cause -> its fixes as drafts -> proof -> card

`explainer.py` has the whole way. Only the scene refers to the user's objects, and it is gone before the frames are freed.
"""
