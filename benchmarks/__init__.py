"""Timings, and the plain implementations that they are measured against."""
