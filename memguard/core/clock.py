"""Tell the time that budgets and measurements go by. Tests replace `now`, and a fork inherits that."""

import time

now = time.perf_counter
