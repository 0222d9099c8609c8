"""Recording ONNX Runtime."""
