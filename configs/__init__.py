"""The packaged recipes and overlays."""
