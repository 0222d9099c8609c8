"""Inductor's text for a GPU. No GPU made it: it is written in the form that Inductor prints."""

import pytest

from stepstats.dialects.pytorch import compiler
from stepstats.dialects.pytorch.inductor import origins
from stepstats.formats.raw.pytorch.compiled.modules import Modules
from stepstats.formats.raw.pytorch.compiled.programs import Program

GRAPH = """\
class GraphModule(torch.nn.Module):
    def forward(self, arg0_1: "f32[8, 4][4, 1]cuda:0", arg1_1: "f32[8][1]cuda:0", arg2_1: "f32[2, 4][4, 1]cuda:0", arg3_1: "f32[3, 8][8, 1]cuda:0"):
        # File: /job.py:9 in forward, code: return self.net(x)
        permute: "f32[4, 8][1, 4]cuda:0" = torch.ops.aten.permute.default(arg0_1, [1, 0]);  arg0_1 = None
        mm_default: "f32[2, 8][8, 1]cuda:0" = torch.ops.aten.mm.default(arg2_1, permute);  permute = None
        add_tensor: "f32[2, 8][8, 1]cuda:0" = torch.ops.aten.add.Tensor(mm_default, arg1_1)
        relu: "f32[2, 8][8, 1]cuda:0" = torch.ops.aten.relu.default(add_tensor);  add_tensor = None
        permute_1: "f32[8, 3][1, 8]cuda:0" = torch.ops.aten.permute.default(arg3_1, [1, 0])
        mm: "f32[2, 3][3, 1]cuda:0" = torch.ops.aten.mm.default(relu, permute_1);  relu = None
        tanh: "f32[2, 3][3, 1]cuda:0" = torch.ops.aten.tanh.default(mm);  mm = None
        return (tanh,)
"""  # noqa: E501
WRAPPER = """\
triton_poi_fused_addmm_relu_0 = async_compile.triton('triton_poi_fused_addmm_relu_0', '''
@triton.jit
def triton_poi_fused_addmm_relu_0(in_out_ptr0, in_ptr0, xnumel, XBLOCK : tl.constexpr):
    pass
''', device_str='cuda')
triton_poi_fused_tanh_1 = async_compile.triton('triton_poi_fused_tanh_1', '''
@triton.jit
def triton_poi_fused_tanh_1(in_out_ptr0, xnumel, XBLOCK : tl.constexpr):
    pass
''', device_str='cuda')

def call(args):
    arg0_1, arg1_1, arg2_1, arg3_1 = args
    args.clear()
    with torch.cuda._DeviceGuard(0):
        torch.cuda.set_device(0)
        arg2_1 = copy_if_misaligned(arg2_1)
        buf0 = empty_strided_cuda((2, 8), (8, 1), torch.float32)
        extern_kernels.mm(arg2_1, reinterpret_tensor(arg0_1, (4, 8), (1, 4), 0), out=buf0)
        buf1 = buf0; del buf0  # reuse
        stream0 = get_raw_stream(0)
        triton_poi_fused_addmm_relu_0.run(buf1, arg1_1, 16, stream=stream0)
        buf2 = empty_strided_cuda((2, 3), (3, 1), torch.float32)
        extern_kernels.mm(buf1, reinterpret_tensor(arg3_1, (8, 3), (1, 8), 0), out=buf2)
        buf3 = buf2; del buf2  # reuse
        triton_poi_fused_tanh_1.run(buf3, 6, stream=stream0)
    return (buf3, )
"""
EVENTS = ["aten::mm", "triton_poi_fused_addmm_relu_0", "aten::mm", "triton_poi_fused_tanh_1"]
CLASSES = ["Linear", "ReLU", "Linear", "Tanh"]


def traced(text):
    ops = [
        {"op": "placeholder", "inputs": [], "dimensions": count, "text": None, "modules": []}
        for count in (2, 1, 2, 2)
    ]
    inputs = ([2, 0, 1], [4], [5, 3], [6])
    for place, (kind, sources) in enumerate(zip(CLASSES, inputs, strict=True)):
        modules = [("L['self'].net", "Sequential"), (f"L['self'].net.{place}", kind)]
        ops.append({"op": kind.lower(), "inputs": sources, "text": text, "modules": modules})
    return ops


@pytest.mark.parametrize("text", ["return self.net(x)", "the line of another script"])
def test_triton_kernels_go_to_their_module_or_the_common_parent(text):
    tree = [{"class": kind} for kind in CLASSES]
    tree.append({"class": "Sequential", "children": {str(at): at for at in range(4)}})
    tree.append({"class": "Model", "children": {"net": 4}})
    names = {at: f"net.{at}" for at in range(4)} | {4: "net", 5: "Model (self)"}
    modules, program = Modules(tree, names), Program(GRAPH, WRAPPER)
    of_ops = modules.of_ops(traced(text), "Model (self)", ())
    found = origins.Traced(traced(text)).origins(program.graph, None)

    def module(call):
        nodes = program.fusion.computed[call]
        places = [at for node in nodes for at in origins.places(found[node])]
        return names[modules.common_parent(of_ops[at] for at in places)]

    matched = program.matched(EVENTS)
    assert {at: module(call) for call, at in matched.items()} == dict(
        enumerate(["net.0", "net", "net.2", "net.3"])
    )
    assert not list(program.unreported(matched, len(EVENTS)))


def test_what_does_not_line_up_is_left_alone():
    program = Program(GRAPH, WRAPPER)
    assert program.matched([]) == {}
    assert sorted(program.matched([*EVENTS, "aten::mm"]).values()) == [1, 3]
    with pytest.raises(ValueError, match="different inputs"):
        origins.Traced(traced(None)[:3]).origins(program.graph, None)


def test_reasons_are_short_and_have_a_cause():
    printing = "Failed to trace builtin operator\n  Explanation: cannot trace `print`\n  Hint: x"
    assert compiler.break_reason(printing) == (
        "Failed to trace builtin operator `print`",
        "logging",
    )
    counter = "6/1: self.calls == 3    # self.calls += 1  # job.py:4 in forward\nUser stack trace:"
    assert compiler.recompile_reason(counter) == ("self.calls == 3", "constant")
    assert list(map(compiler.is_recompile, ["1/0", "10/0", "0/10"])) == [False, False, True]
