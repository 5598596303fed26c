"""Pictures, the run's page and printed tables. The page and the W&B dashboard draw with the same functions."""
