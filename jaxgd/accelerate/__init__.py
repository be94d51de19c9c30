"""Rewrites that give the same result sooner. `door.accelerate` is the only way in."""
