"""The raw files that capture leaves, and a builder of each runtime's steps from them."""
