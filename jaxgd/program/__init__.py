"""The traced function, and what can be proved of it."""
