"""The magics and their panels are here, and no other code knows IPython."""
