"""Models whose coordinates are a linear function of the row."""
