"""Labels of buffers that mean the same in every runtime, and that an analysis may rely on."""

# Before an argument's label: the result that takes its place, after which the argument is dropped.
REPLACEMENT = "new value of "
# Room that a compiler planned for the step, and that holds no value even at the fullest moment.
UNUSED = "set aside by XLA, and unused at the peak"
# The flat buffer in which DDP reduces the gradients of several parameters.
BUCKET = "gradient bucket"
# What a runtime's counter shows, and no known buffer accounts for. The second is its category.
COUNTED_ONLY, UNEXPLAINED = "(counted, but not explained)", "unexplained"
