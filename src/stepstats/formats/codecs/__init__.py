"""Plumbing that several formats share: bytes to records, and back."""
