"""Capturing PyTorch."""

# What torch.compile, FSDP and checkpointing put between a module and its name.
WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
