"""The recognition methods, behind scikit-learn's interface."""
