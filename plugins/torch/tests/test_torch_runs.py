"""What a run asks of the device, on `device="cpu"`, and how the provider joins sessions."""

import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx.parser
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ort_host
from benchmarks.workloads import WORKLOADS
from graphs import make_model, node, run
from ort_host import OrtValue
from ort_host.errors import InvalidArgument
from ort_host_torch import TorchExecutionProvider, hardware
from ort_host_torch.backends import Backend
from ort_host_torch.tape import Tape

pytestmark = pytest.mark.heavy

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
LOOKUP = make_model(
    [node("Gather", ["table", "ids"], ["y"])], {"ids": np.zeros((1, 2), np.int64)}, None, {"table": TABLE}, dynamic=True
)


def open_session(model):
    return ort_host.InferenceSession(model, providers=[TorchExecutionProvider("cpu")])


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def count(self, word):
        return sum(word in function.name() for function, *_ in self.calls)


@pytest.fixture
def captures(monkeypatch):
    """As a CUDA graph does, a replay repeats PyTorch's calls on the same memory, and runs none of the provider."""
    captured = []

    def replay(calls):
        for function, args, kwargs, result in calls:
            if not function.is_view:
                fresh = function(*args, **kwargs)
                for old, new in zip(*map(torch.utils._pytree.tree_leaves, (result, fresh)), strict=True):
                    old.copy_(new)

    def capture(backend, work):
        with Calls() as recorded, monkeypatch.context() as patch:
            patch.setattr(Tape, "send", None)  # Nothing can be uploaded during a capture.
            result = work()
        captured.append(recorded)
        return lambda: replay(recorded.calls), result

    monkeypatch.setattr(Backend, "can_capture", True)
    monkeypatch.setattr(Backend, "capture", capture)
    return captured


def test_minilm_is_captured_once_with_fused_kernels_and_no_wait_and_its_replays_are_right(captures):
    workload = WORKLOADS["minilm-1x16"]
    session, oracle = open_session(workload.model()), ort_host.InferenceSession(workload.model())
    feeds = [workload.feeds() | {"input_ids": np.full((1, 16), 1000 + turn)} for turn in range(5)]
    results = [session.run_with_ort_values(None, feed)[0] for feed in feeds]
    for feed, result in zip(feeds, results, strict=True):
        np.testing.assert_allclose(result.numpy(), oracle.run(None, feed)[0], atol=1e-4)
    [recorded] = captures
    assert (recorded.count("flash_attention"), recorded.count("layer_norm")) == (6, 13)
    assert recorded.count("_local_scalar_dense") == recorded.count("nonzero") == 0
    assert sum(stats.bytes_in_use for stats in session.get_allocator_stats().values()) > 80e6


@pytest.mark.parametrize("bad", [4, -5, 2**40])
def test_a_bad_index_is_an_error_in_every_kind_of_run_and_harms_no_later_one(captures, bad):
    session = open_session(LOOKUP)
    for _ in range(3):
        with pytest.raises(InvalidArgument, match=r"Gather.*out of bounds for an axis of size 4"):
            session.run(None, {"ids": np.array([[0, bad]])})
        np.testing.assert_array_equal(session.run(None, {"ids": np.array([[3, -4]])})[0], TABLE[[[3, 0]]])
    assert len(captures) == 1


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')


BRANCHES = """{
    y = If(flag) <
        then_branch = a () => (float[?] t) { t = Neg(x) },
        else_branch = b () => (float[?] e) { e = Concat<axis = 0>(x, x) }
    >
}"""


def test_a_branch_that_the_host_chooses_is_replayed_for_each_choice(captures):
    model = parse("g (float[n] x, bool flag) => (float[?] y) " + BRANCHES)
    session = open_session(model)
    for turn in range(8):
        feed = {"x": TABLE[0] + turn, "flag": np.array(turn % 2 == 0)}
        np.testing.assert_array_equal(session.run(None, feed)[0], run(model, feed)[0])
    assert len(captures) == 2


def test_work_that_depends_on_data_is_never_replayed(captures):
    choice = "{ sum = ReduceSum<keepdims = 0>(x)  half = Constant<value_float = 0.5>()  flag = Greater(sum, half)"
    model = parse("g (float[n] x) => (float[?] y) " + choice + BRANCHES[1:])
    session = open_session(model)
    for sign in (1, 1, 1, 1, -1):
        feed = {"x": TABLE[1] * sign}
        np.testing.assert_array_equal(session.run(None, feed)[0], run(model, feed)[0])
    assert not captures


def test_a_loop_runs_whole_on_the_device():
    model = parse("""g (float[3] x, int64 trips) => (float[3] y) {
        y = Loop(trips, , x) <body = b (int64 i, bool c, float[3] old) => (bool d, float[3] new) {
            d = Identity(c)
            step = Cast<to = 1>(i)
            more = Add(old, step)
            new = Add(more, x)
        }>
    }""")
    session = open_session(model)
    assert [part.ep_name for part in session.get_provider_graph_assignment_info()] == [TorchExecutionProvider.type]
    for trips in (0, 4, 4):
        [y] = session.run(None, {"x": TABLE[1], "trips": np.array(trips)})
        np.testing.assert_array_equal(y, TABLE[1] * (trips + 1) + sum(range(trips)))


def test_an_output_is_no_view_of_a_weight():
    model = make_model([node("Gather", ["table", "row"], ["y"])], {"row": np.array(0)}, None, {"table": TABLE})
    session = open_session(model)
    session.run_with_ort_values(None, {"row": np.array(1)})[0].update_inplace(np.zeros(3, np.float32))
    np.testing.assert_array_equal(session.run(None, {"row": np.array(1)})[0], TABLE[1])


def test_a_programs_own_tensors_are_bound_by_address_and_results_shared_through_dlpack():
    session, ids, out = open_session(LOOKUP), torch.tensor([[2, 1]]), torch.zeros(1, 2, 3)
    binding = session.io_binding()
    binding.bind_input("ids", "torch", 0, np.int64, ids.shape, ids.data_ptr())
    binding.bind_output("y", "torch", 0, np.float32, out.shape, out.data_ptr())
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(out, TABLE[[[2, 1]]])
    value = OrtValue.ortvalue_from_numpy(TABLE, "torch")
    assert torch.from_dlpack(value).data_ptr() == value.data_ptr()


def test_float32_stays_float32_whatever_the_program_has_told_pytorch(request):
    switches = torch.backends.mkldnn.matmul, torch.backends.cuda.matmul, torch.backends.cudnn.conv
    for switch, rough in zip(switches, ("bf16", "tf32", "tf32"), strict=True):
        request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
        switch.fp32_precision = rough
    seen, a = set(), np.random.default_rng(0).standard_normal((64, 64), np.float32)

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "mm" in function.name():
                seen.add(tuple(switch.fp32_precision for switch in switches))
            return function(*args, **(kwargs or {}))

    model = make_model([node("MatMul", ["a", "a"], ["y"])], {"a": a})
    for use_tf32 in ("0", "1"):
        session = ort_host.InferenceSession(model, providers=[TorchExecutionProvider("cpu", use_tf32)])
        with Watching(), torch.autocast("cpu"):
            np.testing.assert_allclose(session.run(None, {"a": a})[0], a @ a, atol=1e-4)
    assert seen == {("ieee", "ieee", "ieee"), ("ieee", "tf32", "tf32")}
    assert [switch.fp32_precision for switch in switches] == ["bf16", "tf32", "tf32"]


@pytest.mark.parametrize(
    ("options", "words"), [({"device": "cuda:99"}, "no device 'cuda:99'"), ({"use_tf32": 2}, "0 or")]
)
def test_a_wrong_option_is_named(options, words):
    with pytest.raises(InvalidArgument, match=words):
        TorchExecutionProvider(**options)


@pytest.mark.skipif(sys.platform == "darwin", reason="Apple's GPU needs no build of its own")
@pytest.mark.parametrize(
    ("build", "files", "visible", "expected"),
    [
        ("cuda = None", ["/dev/nvidiactl"], "0", None),
        ("cuda = '13.0'", [], "0", None),
        ("cuda = '13.0'", ["/dev/nvidiactl"], "0", "cuda"),
        ("cuda = '13.0'", ["/dev/nvidiactl"], "", None),
        ("hip = '7.0'", ["/dev/kfd"], "0", "cuda"),
        ("xpu = '2025'", ["/dev/dri/renderD*"], "", "xpu"),
    ],
)
def test_a_gpu_is_likely_with_a_build_and_a_driver_for_it(build, files, visible, expected, tmp_path, monkeypatch):
    (tmp_path / "version.py").write_text(build)
    monkeypatch.setattr(hardware, "find_spec", lambda name: SimpleNamespace(origin=tmp_path / "__init__.py"))
    monkeypatch.setattr(hardware, "glob", SimpleNamespace(glob=files.__contains__))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert hardware.likely_gpu.__wrapped__() == expected


def in_a_process(likely, program):
    """With PyTorch's own answer that there is no GPU."""
    start = f"""
import importlib, os, sys, numpy as np, ort_host, ort_host_torch
os.environ["CUDA_VISIBLE_DEVICES"] = ""
ort_host_torch.hardware.likely_gpu = lambda: {likely!r}
ort_host_torch.TorchExecutionProvider = importlib.reload(ort_host_torch.provider).TorchExecutionProvider
model = {LOOKUP.SerializeToString()!r}
"""
    return subprocess.run([sys.executable, "-c", start + program], check=True, capture_output=True, text=True).stdout


def test_without_a_gpu_it_is_no_default_and_pytorch_is_not_imported():
    program = """
ort_host.InferenceSession(model, providers=ort_host.get_available_providers()); ort_host.get_ep_devices()
print(ort_host.InferenceSession(model).get_providers(), ort_host.get_device(), "torch" in sys.modules)"""
    assert in_a_process(None, program) == "['NumbaJitExecutionProvider', 'CPUExecutionProvider'] CPU False\n"


def test_with_a_gpu_it_answers_to_cuda_and_only_its_own_sessions_import_pytorch():
    program = """
ort_host.InferenceSession(model, providers=["CPUExecutionProvider"])
print(ort_host.get_available_providers()[:2], ort_host.get_device(), "torch" in sys.modules)
session = ort_host.InferenceSession(model)
print(session.get_providers()[0], any("Torch" in part.ep_name for part in session.get_provider_graph_assignment_info()))
"""
    assert in_a_process("cuda", program).splitlines() == [
        "['CUDAExecutionProvider', 'TorchExecutionProvider'] GPU False",
        "TorchExecutionProvider False",  # The guess was wrong, so it leaves the nodes to the processor's providers.
    ]
