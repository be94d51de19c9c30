"""The loop that takes the steps, and `minimize` and `argmin` on top of it."""
