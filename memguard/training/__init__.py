"""Feed a Dataset on disk to a training loop."""
