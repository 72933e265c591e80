"""Sets the columns of a sample beside those of its population."""
