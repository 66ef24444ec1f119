"""Plain NumPy and SciPy versions. They share no code with gaittorch, and are the tests' oracles."""
