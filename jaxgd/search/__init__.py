"""Many points or runs at once: grids, sweeps and multistart."""
