"""Fits of models to data, with errors."""
