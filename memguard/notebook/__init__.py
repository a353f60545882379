"""The magics and their panels: the only code that knows IPython."""
