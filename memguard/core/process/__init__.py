"""A child process that cannot hurt the kernel: start it, watch it, kill it."""
