"""The user's cost as a pure, checked function of a parameter vector and data."""
