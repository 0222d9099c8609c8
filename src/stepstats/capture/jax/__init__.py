"""Watching jitted JAX functions."""
