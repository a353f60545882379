"""Both ends of a map: files into a Dataset, and a Dataset into a training loop."""
