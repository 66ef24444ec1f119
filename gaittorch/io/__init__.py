"""File formats, directory layouts and the dataset reader."""
