"""The search for starting values."""
