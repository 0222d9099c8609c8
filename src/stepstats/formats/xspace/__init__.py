"""XSpace, the format of the profiler that TensorFlow 2 and JAX share (.xplane.pb)."""
