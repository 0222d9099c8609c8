"""What XLA's opcodes, and the scopes that JAX gives them, mean."""
