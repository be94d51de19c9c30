"""A fit's data as users hold them, read and checked."""
