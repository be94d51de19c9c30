"""Long tables, and one fit to groups that share parameters."""
