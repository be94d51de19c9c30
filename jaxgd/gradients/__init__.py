"""Checks on gradients: against a formula, against differences, and for NaN."""
