"""Recording jitted JAX functions."""
