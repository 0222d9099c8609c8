"""Watching TensorFlow."""
