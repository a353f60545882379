"""Forecast whether a cell's models fit a card, or the RAM, without running them. That is the preflight.

`preflight` is the whole way of one. It works in the kernel, as do `job`, `target`, `outcome`, `fixes` and `view`.
`session` starts a sealed child, and the modules of `traced` run the user's code there.
"""
