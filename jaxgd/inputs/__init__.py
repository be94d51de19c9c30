"""What users pass, as arrays: data, frames and parameters, with their checks."""
