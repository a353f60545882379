"""Run a model on hollow tensors, which have shapes and no values, and replay its allocations on a card.

`cards`, `trace`, `allocators`, `loops`, `need` and `fit` are plain data and arithmetic. The other modules import torch
and patch it for good, so they are only for a process that will be thrown away. `forked` makes one.
"""
