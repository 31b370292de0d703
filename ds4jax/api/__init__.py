"""`load`, and what it returns."""
