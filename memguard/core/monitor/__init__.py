"""The monitor is a small process that holds the limit while the kernel is too busy to. A kernel has one.

    kernel (client.py)                        monitor (main.py)
    GUARD, with a shared page      ------>    kernel_watch.py caps and signals the kernel, and ends a greedy child
    POOL, with a socket            ------>    pool_watch.py freezes that pool's workers short of the limit
    WAKE                           ------>    it polls at once

The monitor imports this folder as a package of its own, so that it starts without loading memguard. Every module here
but `client.py` may therefore import only the standard library and, by relative imports, its neighbours.
"""

GUARD, POOL, WAKE = b"g", b"p", b"w"  # what the kernel says
WATCHING, FROZEN = b".", b"!"  # what the monitor says on a pool's socket
