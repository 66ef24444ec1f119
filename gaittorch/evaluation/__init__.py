"""Evaluate recognition methods on a data directory: protocols, scoring, results and reports."""
