"""Capturing PyTorch."""
