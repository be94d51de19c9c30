"""`fit_many`: data sets that one program serves, fitted many at a time."""
