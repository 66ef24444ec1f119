"""Templates, and the encoders that extract them from aligned sequences."""
