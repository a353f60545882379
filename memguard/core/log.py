"""The trace of each decision: `logging.getLogger("memguard").setLevel(logging.DEBUG)`, with a handler."""

import logging

log = logging.getLogger("memguard")
