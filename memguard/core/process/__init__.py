"""Start, watch and kill child processes, which cannot hurt the kernel."""
