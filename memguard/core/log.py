"""Trace each decision. To see that, add a handler and call `logging.getLogger("memguard").setLevel(logging.DEBUG)`."""

import logging

log = logging.getLogger("memguard")
