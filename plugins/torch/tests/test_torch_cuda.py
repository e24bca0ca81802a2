"""Streams, graphs and memory of a real CUDA device."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ort_host
from graphs import make_model, node
from ort_host import OrtValue
from ort_host.errors import Fail, InvalidArgument

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

CUDA = "CUDAExecutionProvider"
WIDTH = 256
TABLE, WEIGHTS = np.random.default_rng(0).standard_normal((2, WIDTH, WIDTH), np.float32)
PRODUCT = [node("MatMul", ["x", "w"], ["product"]), node("Relu", ["product"], ["y"])]
LAYER = make_model(PRODUCT, {"x": TABLE}, None, {"w": WEIGHTS}, dynamic=True)
LOOKUP = make_model(
    [node("Gather", ["table", "ids"], ["x"]), *PRODUCT],
    {"ids": np.arange(2)},
    None,
    {"table": TABLE, "w": WEIGHTS},
    dynamic=True,
)


def open_session(model):
    return ort_host.InferenceSession(model, providers=[CUDA])


def assert_layer(actual, x):
    """TF32 would be a hundred times as far off."""
    np.testing.assert_allclose(actual, np.maximum(x.astype(np.float64) @ WEIGHTS, 0), atol=2e-4)


def delay():
    """Keeps the current stream busy, so that work which fails to wait for it overtakes it."""
    torch.cuda._sleep(100_000_000)


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (seen.append(id(graph)), replay(graph)))
    return seen


def test_it_joins_by_default_and_lists_its_devices():
    session = ort_host.InferenceSession(LAYER)
    assert [part.ep_name for part in session.get_provider_graph_assignment_info()] == ["TorchExecutionProvider"]
    assert ort_host.get_device() == "GPU"
    kinds = [found.device.type for found in ort_host.get_ep_devices()]
    assert kinds.count(ort_host.OrtHardwareDeviceType.GPU) == torch.cuda.device_count()


def test_replays_change_no_earlier_result_and_survive_a_bad_index(replays):
    session, results = open_session(LOOKUP), []
    for turn in range(6):
        results += session.run_with_ort_values(None, {"ids": np.array([turn, -1])})
        with pytest.raises(InvalidArgument, match="out of bounds"):
            session.run(None, {"ids": np.array([turn, WIDTH])})
    for turn, result in enumerate(results):
        assert_layer(result.numpy(), TABLE[[turn, -1]])
    assert (len(replays), len(set(replays))) == (10, 1)


def test_threads_capture_and_replay_beside_each_other_and_beside_pytorch(replays):
    sessions = [open_session(LOOKUP) for _ in range(2)]

    def client(seed):
        rng = np.random.default_rng(seed)
        for _ in range(150):
            ids = rng.integers(WIDTH, size=rng.integers(1, 12))
            assert_layer(sessions[seed % 2].run(None, {"ids": ids})[0], TABLE[ids])
            with torch.cuda.stream(torch.cuda.Stream()):
                assert torch.from_numpy(ids).cuda().sum().item() == ids.sum()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(client, range(6)))
    assert replays


def test_dlpack_orders_the_streams_of_both_sides():
    session, table = open_session(LAYER), torch.from_numpy(TABLE).cuda()
    for turn in range(5):
        with torch.cuda.stream(torch.cuda.Stream()):
            delay()
            x = OrtValue.from_dlpack(table.roll(turn, 0))
        options = ort_host.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        delay()
        [y] = session.run_with_ort_values(None, {"x": x}, options)
        with torch.cuda.stream(torch.cuda.Stream()):
            assert_layer(torch.from_dlpack(y).cpu().numpy(), np.roll(TABLE, turn, 0))


def test_tensors_are_bound_by_address():
    session, out = open_session(LAYER), torch.zeros(WIDTH, WIDTH, device="cuda")
    x, binding = torch.zeros_like(out), session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, out.shape, out.data_ptr())
    for turn in range(5):
        rolled = torch.from_numpy(TABLE).cuda().roll(turn, 0)
        delay()
        x.copy_(rolled)
        session.run_with_iobinding(binding)
        assert_layer(out.cpu().numpy(), np.roll(TABLE, turn, 0))


def test_an_array_may_change_once_a_queued_run_has_returned():
    session, options = open_session(LAYER), ort_host.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    pinned = torch.empty(WIDTH, WIDTH, pin_memory=True).numpy()
    for x in (pinned, TABLE.copy()) * 3:
        x[...] = TABLE
        delay()
        [y] = session.run_with_ort_values(None, {"x": x}, options)
        x[...] = 0
        assert_layer(y.numpy(), TABLE)


def test_a_tensor_that_does_not_fit_is_an_error_and_harms_no_later_run():
    feed = {"x": np.ones(1, np.float32), "shape": np.array([4])}
    session = open_session(make_model([node("Expand", ["x", "shape"], ["y"])], feed))
    with pytest.raises(Fail, match="memory"):
        session.run(None, feed | {"shape": np.array([2**40])})
    np.testing.assert_array_equal(session.run(None, feed)[0], np.ones(4))


def test_memory_goes_back_with_its_session():
    def reserved_after(sessions):
        for _ in range(sessions):
            session = open_session(LAYER)
            for rows in [*range(1, 12)]:
                for _ in range(3):
                    session.run(None, {"x": TABLE[:rows]})
        del session
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    torch._C._cuda_clearCublasWorkspaces()
    assert reserved_after(1) >= reserved_after(4)
