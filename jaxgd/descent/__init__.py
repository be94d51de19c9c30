"""The loop, what stops it, its history, and the verdict on where it ended."""
