"""The tables that every other part speaks."""
