"""What the names of ONNX's ops and types, and of ONNX Runtime's nodes, mean."""
