"""Methods: each a pure `init` and `step`."""
