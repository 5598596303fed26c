"""Running a model file on recordings, and exporting it. Nothing here imports Lightning."""
