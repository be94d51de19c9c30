"""Standard errors and profiles."""
