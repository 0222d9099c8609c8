"""A module per question. Each takes a Trace, returns plain data and draws nothing."""
