"""The corpus, its feature store, batches and augmentation. Only `datamodule` imports Lightning."""
