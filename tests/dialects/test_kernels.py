"""Kernels by their names: their classes, and which are collectives."""

import json

import polars as pl
import pytest
from helpers import FIXTURES, SHARED, needs_shared

import stepstats
from stepstats.dialects import collectives
from stepstats.dialects.gpu.short_names import short_kernel_name
from stepstats.dialects.ops import family_of
from stepstats.messages import RunMetadata
from stepstats.messages._schema.xspace_pb2 import XSpace
from stepstats.trace.schema import is_kernel

NATIVE = "void at::native::"
ALL_REDUCES = [
    "void vllm::cross_device_reduce_2stage<__half, 8>(vllm::RankData*)",
    "_ZN5aiter26cross_device_reduce_1stageIDF16bLi8EEEvPNS_8RankDataE",
    "void quickreduce::allreduce_prototype_twoshot<AllReduceTwoshot<__half>, __half>(__half*)",
    "void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<1>()",
    "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(int)",
    "twoShotAllReduceKernel",
]
EXPERT_EXCHANGES = [
    "void deep_ep::intranode::notify_dispatch<8>(int const*)",
    "void deep_ep::internode_ll::combine<false, 7168>(void*)",
    "void dpsk::ep::internode::dispatch_ll<true, 3, 10, 7168>(void*)",
    "EpDispatchIntraNodeKernel_bf16",
    "void tensorrt_llm::kernels::moe_comm::moeA2ACombineKernel<float, 8>(int)",
    "void (anonymous namespace)::dispatchKernel<10u, true, true>(int*)",
]
# As each library spells its kernels, with long lists of arguments cut short.
CLASSES = {
    "matrix product": [
        "ampere_bf16_s16816gemm_bf16_128x256_ldg8_f2f_stages_64x3_tn",
        "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNN",
        "void cutlass::Kernel2<cutlass_80_tensorop_bf16_s16816gemm_relu_bf16_64x64_tn>(Params)",
        "Cijk_Alik_Bljk_BBS_BH_Bias_HAS_SAV_UserArgs_MT256x128x64",
        "triton_tem_fused_addmm_3",
        "gemm_fusion_dot_7",
    ],
    "attention": [
        "void flash::flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel<Flash_bwd_kernel_traits<64>>()",
        "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<>>>()",
        "fmha_cutlassF_f32_aligned_64x64_rf_sm80(AttentionKernel<float>::Params)",
        "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7",
        "triton_tem_fused_flex_attention_0",
        "void flash::flash_fwd_mla_combine_kernel<cutlass::bfloat16_t, 512>(Params)",
    ],
    "convolution": [
        "sm90_xmma_dgrad_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc",
        "volta_scudnn_winograd_128x128_ldg1_ldg4_relu_tile148t_nt_v1",
        "igemm_wrw_gtcx3_nhwc_bf16_bx0_ex1",
        "miopenSp3AsmConv_v30_3_1_gfx9_fp32_f2x3_stride1",
        "Conv2DBackpropInput",
    ],
    "normalisation": [
        NATIVE + "(anonymous namespace)::vectorized_layer_norm_kernel<float, float>(int)",
        "void cudnn::bn_fw_tr_1C11_kernel_NCHW<float, float, int, 512, true, 1>()",
        "MIOpenBatchNormFwdTrainSpatial",
        "triton_per_fused__softmax_1",
    ],
    "elementwise": [
        NATIVE + "vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>(int)",
        "triton_poi_fused_convolution_relu_0",
        "loop_add_fusion",
        "triton_poi_fused_add_all_reduce_3",
        "SigmoidGrad",
    ],
    "reduction": [
        NATIVE + "reduce_kernel<512, 1, at::native::ReduceOp<float, NormTwoOps<float>>>()",
        "triton_red_fused_convolution_backward_sum_2",
        "void split_embedding_codegen_forward_unweighted_kernel<float>(fbgemm_gpu::Divisor)",
    ],
    "copy": [
        NATIVE + "elementwise_kernel<128, 2, at::native::direct_copy_kernel_cuda(Iterator&)>(int)",
        "void vllm::reshape_and_cache_flash_kernel<__nv_bfloat16>()",
        "void cudnn::ops::nchwToNhwcKernel<float, float, float, false, true>()",
    ],
    "communication": [
        "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
        "void rccl_main_kernel<1, 2>(ncclDevComm*)",
        *ALL_REDUCES,
        *EXPERT_EXCHANGES,
    ],
    "other": ["my_own_kernel", "void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long)"],
}


def kineto(*names):
    events = [
        {"ph": "X", "cat": "kernel", "name": name, "pid": 0, "tid": 7, "ts": 1 + 9 * at, "dur": 5}
        for at, name in enumerate(names)
    ]
    return json.dumps({"traceEvents": events}).encode()


def xspace(name):
    space = XSpace()
    plane = space.planes.add(name="/device:GPU:0")
    plane.event_metadata.add(key=1).value.name = name
    line = plane.lines.add(id=1, name="Stream #1", timestamp_ns=1000)
    line.events.add(metadata_id=1, offset_ps=0, duration_ps=5_000_000)
    return space.SerializeToString()


def run_metadata(name):
    message = RunMetadata()
    stream = message.step_stats.dev_stats.add(device="/device:GPU:0/stream:7")
    stream.node_stats.add(node_name=name, all_start_micros=1, all_end_rel_micros=5)
    return message.SerializeToString()


def timeline(name):
    process = {"name": "/device:GPU:0/stream:7 Compute"}
    events = [
        {"ph": "M", "name": "process_name", "pid": 1, "args": process},
        {
            "ph": "X",
            "cat": "Op",
            "name": "unknown",
            "pid": 1,
            "ts": 1,
            "dur": 5,
            "args": {"name": name},
        },
    ]
    return json.dumps({"traceEvents": events}).encode()


def loaded(tmp_path, content):
    (tmp_path / "trace").write_bytes(content)
    return stepstats.load(tmp_path / "trace")


def test_each_library_s_kernels_get_their_class(tmp_path):
    right = {name: kind for kind, names in CLASSES.items() for name in names}
    assert dict(loaded(tmp_path, kineto(*right)).ops["op", "kernel_class"].rows()) == right


@pytest.mark.parametrize("written", [kineto, xspace, run_metadata, timeline])
def test_one_line_teaches_every_reader_a_collective_kernel(tmp_path, monkeypatch, written):
    name = "acme_ring_all_gather_bf16"

    def meaning():
        trace = loaded(tmp_path, written(name))
        kind, kernel_class = trace.ops.select("kind", "kernel_class").row(0)
        return kind, kernel_class, trace.collectives["call"].to_list()

    assert meaning() == ("kernel", "other", [])
    monkeypatch.setattr(collectives, "KERNELS", [*collectives.KERNELS, "^acme_ring"])
    assert meaning() == ("collective", "communication", ["all_gather"])
    assert family_of("acme_ring_step") == "communication"


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("ncclKernel_ReduceScatter_RING_LL_Sum_float(ncclWork)", "reduce_scatter"),
        ("ncclKernel_Reduce_RING_LL_Sum_float(ncclWork)", "reduce"),
        ("ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t(ncclWork)", None),
        ("ncclDevKernel_Generic(ncclSendArgs)", None),
        ("CollectiveReduceV2", "all_reduce"),
        ("CollectiveBcastSend", "broadcast"),
        ("collective-permute-start", "permute"),
        ("all-to-all", "all_to_all"),
        *((name, "all_reduce") for name in ALL_REDUCES),
        *((name, "all_to_all") for name in EXPERT_EXCHANGES),
    ],
)
def test_a_kernel_s_name_gives_its_call_only_where_it_is_certain(tmp_path, name, call):
    assert loaded(tmp_path, xspace(name)).collectives["call"].to_list() == [call]


def test_only_an_accelerator_s_work_has_a_class():
    ops = stepstats.load(FIXTURES / "jobs" / "simulated-device.json.gz").ops
    on_device = pl.col("device") == "GPU:0"
    assert ops.filter(~on_device)["kernel_class"].count() == 0
    assert not ops.filter(on_device)["kernel_class"].has_nulls()
    assert set(ops.filter(kind="copy")["kernel_class"]) == {"copy"}


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (
            "void cutlass::Kernel<cutlass_s1688dgrad_tf32>(cutlass_s1688dgrad_tf32::Params)",
            "Kernel<cutlass_s1688dgrad_tf32>",
        ),
        ("_ZN7ck_tile6kentryILi1ENS_12Rmsnorm2dFwdINS_8EpilogueEEEEEvv", "kentry<Rmsnorm2dFwd>"),
    ],
)
def test_a_library_s_one_launcher_is_named_by_what_it_runs(name, short):
    assert short_kernel_name(name) == short


@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        "traces/kineto/tracelens-h100-bert-small.pt.trace.json.gz",
        "traces/kineto/tracelens-vllm-decode-graph.pt.trace.json.gz",
        "traces/kineto/hta-rocm-mi250.pt.trace.json.gz",
        "gpu_traces/real/vit-h100.json.gz",
        "gpu_traces/real/vllm-piecewise.json.gz",
        *(
            pytest.param(f"gpu_traces/real/{name}", marks=pytest.mark.slow)
            for name in (
                "resnet-ddp-mi300.json.gz",
                "resnet-unmarked.json.gz",
                "dlrm-8-ranks.tar.gz",
            )
        ),
    ],
)
def test_nearly_all_kernel_time_of_real_traces_has_a_class(name):
    if not (SHARED.parent / name).exists():
        pytest.skip(f"../shared/{name} is absent")
    ops = stepstats.load(SHARED.parent / name).ops.filter(is_kernel)
    assert ops.filter(kernel_class="other")["duration_ns"].sum() < 0.05 * ops["duration_ns"].sum()
