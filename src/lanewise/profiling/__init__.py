"""Where a run's time goes, and how fast this machine could be."""
