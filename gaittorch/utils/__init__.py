"""Argument validation, label encoding and file helpers, which know nothing of gait."""
