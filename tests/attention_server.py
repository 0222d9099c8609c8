"""Profiles attention on inputs of the given lengths: attention_server.py FOLDER LENGTH...

Its arena grows by just what is asked for, as servers set it to save memory. That setting holds for
the whole process.
"""

import sys

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper

folder, *lengths = sys.argv[1:]
shapes = {"q": ["n", 4], "k": [4, "n"], "y": ["n", 4]}
q, k, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items())
nodes = [
    helper.make_node("MatMul", ["q", "k"], ["scores"], "/attention/MatMul"),
    helper.make_node("Softmax", ["scores"], ["weights"], "/attention/Softmax"),
    helper.make_node("MatMul", ["weights", "q"], ["y"], "/mix/MatMul"),
]
graph = helper.make_graph(nodes, "attention", [q, k], [y])
model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])

arena = ort.OrtMemoryInfo(
    "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
)
ort.create_and_register_allocator(arena, ort.OrtArenaCfg({"arena_extend_strategy": 1}))
options = ort.SessionOptions()
options.add_session_config_entry("session.use_env_allocators", "1")
options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
options.optimized_model_filepath, options.log_severity_level = f"{folder}/optimized.onnx", 3

session = ort.InferenceSession(model.SerializeToString(), options)
for length in map(int, lengths):
    session.run(None, {"q": np.ones((length, 4), "f"), "k": np.ones((4, length), "f")})
session.end_profiling()
