"""A run from start to end: its config, its stages, resuming, and choosing and scoring the final model."""
