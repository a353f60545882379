"""What a function captures: its digest for resuming, and the state that it changes."""
