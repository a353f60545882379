"""Tell whether `gc.freeze()` hides objects from a search of the heap, as it does once a server such as vLLM has started."""

import gc

_PYTHONS_OWN = 1000  # Python 3.12 freezes a few hundred objects itself


def hides_objects() -> bool:
    return gc.get_freeze_count() > _PYTHONS_OWN
