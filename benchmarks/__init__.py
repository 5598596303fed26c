"""Benchmarks of speed and of accuracy. They are not part of the package."""
