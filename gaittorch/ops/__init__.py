"""Batched tensor functions that know nothing of gait. Each runs where its input is."""
