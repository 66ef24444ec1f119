"""Train the networks: `gaittorch train`, and `python -m gaittorch.training` for the segmenter."""
