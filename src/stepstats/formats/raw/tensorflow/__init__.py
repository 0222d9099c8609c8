"""The steps of a Session or a tf.function, from their raw files."""
