"""ONNX models and ONNX Runtime's profiles, read without either library."""
