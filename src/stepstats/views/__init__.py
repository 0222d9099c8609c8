"""Answers, laid out for a reader."""
