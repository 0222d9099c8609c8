"""Recording TensorFlow."""
