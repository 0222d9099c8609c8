"""What the runtimes' names mean. No other layer knows that `nccl:all_reduce` is a collective."""
