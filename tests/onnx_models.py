"""Small ONNX models, which old versions of ONNX Runtime load too."""

import numpy as np
import onnx


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def model(text, names=(), opset=17, **weights):
    header = f'<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1]>'
    built = onnx.parser.parse_model(f"{header} g {text}")
    built.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    for node, name in zip(built.graph.node, names, strict=False):
        node.name = name
    return built


def mlp():
    return model(
        """(float[batch,16] x) => (float[batch,4] y)
        { h = Gemm(x, w1, b) a = Relu(h) y = MatMul(a, w2) }""",
        ["/net/fc1/Gemm", "/net/act/Relu", "/net/fc2/Mat Mul:0"],
        w1=ones(16, 32),
        b=ones(32),
        w2=ones(32, 4),
    )
