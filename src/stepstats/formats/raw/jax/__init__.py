"""The steps of a jitted JAX function, from their raw files."""
