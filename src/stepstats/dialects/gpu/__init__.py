"""What the names of an accelerator's kernels, and of its driver's calls, mean."""
