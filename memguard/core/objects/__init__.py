"""Look into the objects of a notebook, without running any of its code."""
