"""A fresh interpreter that starts with this folder on its path gets the stand-in GPUs too."""

import os

if count := os.environ.get("STAND_IN_GPUS"):
    import stand_in_cuda

    stand_in_cuda.install(int(count), setattr)
