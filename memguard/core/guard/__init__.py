"""Stop any code that would take the kernel past its limit."""
