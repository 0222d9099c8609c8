"""TensorFlow's RunMetadata: its encodings, and its meaning as tables in both directions."""
