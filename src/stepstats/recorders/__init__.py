"""A module per runtime. Only these import one, and only when used."""
