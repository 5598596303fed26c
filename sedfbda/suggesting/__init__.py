"""Picking the stretches of unlabelled audio that are most worth labelling, and joining them into a reel."""
