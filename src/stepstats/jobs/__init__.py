"""Work on many files: each is reduced by itself, in local processes or on a cluster."""
