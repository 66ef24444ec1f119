"""Silhouette preprocessing: masks, alignment, gait cycles and quality checks."""
