"""Where a run's tasks are done. Only an engine knows which engine it is."""
