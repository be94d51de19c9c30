"""A cost on some of its rows, as an unbiased estimate of the whole."""
