"""The two rules for integers that are part of the reference."""
