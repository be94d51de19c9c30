"""Whether a point is a minimum and, if it is not, why."""
