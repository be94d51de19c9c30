"""How a program runs: directly or compiled, and on which devices."""
