"""Watching ONNX Runtime."""
