"""Rewrites of a traced cost that give the same result sooner on a CPU. Start at `tuning`."""
