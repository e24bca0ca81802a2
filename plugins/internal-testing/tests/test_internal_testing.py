import re

import numpy as np
import pytest
from onnx import TensorProto, helper

import ort_host
from graphs import CPU, TESTING, make_model, node
from hosting import FEEDS, X, chain, device, layout, open_session
from ort_host import sdk
from ort_host.errors import Fail, InvalidArgument


@pytest.mark.parametrize("ops", [["Neg", "Abs"], "Neg, Abs"])
def test_it_fuses_the_operators_that_it_is_told_to(ops):
    session = open_session(chain("Neg", "Abs", "Exp", "Neg"), (TESTING, {"ops": ops}))
    assert layout(session) == [(TESTING, ["n0", "n1"]), (CPU, ["n2"]), (TESTING, ["n3"])]


def test_a_stop_op_and_all_downstream_of_it_stay_out():
    session = open_session(chain("Neg", "Exp", "Neg"), (TESTING, {"ops": "Neg,Exp", "stop_ops": "Exp"}))
    assert layout(session) == [(TESTING, ["n0"]), (CPU, ["n1"]), (CPU, ["n2"])]


def test_partitions_are_named_by_model_hash_and_id():
    parts = open_session(chain("Neg", "Exp", "Neg"), (TESTING, {"ops": "Neg"})).get_provider_graph_assignment_info()
    first, second = (re.fullmatch(r"InternalTestingEP_(\d+)_(\d+)", part.name) for part in parts if part.is_compiled)
    assert (first[1], first[2], second[2]) == (second[1], "0", "1")


@pytest.mark.parametrize(("flag", "printed"), [(True, True), ("1", True), ("false", False)])
def test_debug_output_prints_each_group(capsys, flag, printed):
    open_session(chain("Neg"), (TESTING, {"ops": "Neg", "debug_output": flag}))
    assert ("group 0: [\"node 'n0' (Neg)\"]" in capsys.readouterr().err) == printed


def test_it_returns_zeros_from_its_own_allocator_and_takes_unknown_sizes_as_one():
    model = chain("Exp")
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3]))
    session = open_session(model, (TESTING, {"ops": "Exp"}))
    [zeros] = session.run(None, FEEDS)
    np.testing.assert_array_equal(zeros, np.zeros((1, 3), np.float32), strict=True)
    assert session.get_allocator_stats()[sdk.MemoryInfo("InternalTestingEP")].bytes_in_use == 12


def test_an_unknown_rank_is_an_error():
    model = chain("Exp")
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, None))
    with pytest.raises(Fail, match=r"rank .* of 'v0' is unknown"):
        open_session(model, (TESTING, {"ops": "Exp"})).run(None, FEEDS)


def test_it_joins_only_sessions_that_name_it():
    assert TESTING not in ort_host.get_available_providers() + ort_host.InferenceSession(chain("Neg")).get_providers()


@pytest.mark.parametrize("options", [{"opps": "Neg"}, {"fail": "always"}, {"kernel_ops": "Add"}])
def test_wrong_options_are_refused(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        open_session(chain("Neg"), (TESTING, options))


def test_two_devices_can_be_asked_for_by_name():
    first, second = {"ops": "Neg", "device_id": "0"}, {"ops": "Abs", "device_id": "1", "name": "Second"}
    session = open_session(chain("Neg", "Abs"), (TESTING, first), (TESTING, second))
    assert layout(session) == [(TESTING, ["n0"]), ("Second", ["n1"])]
    np.testing.assert_array_equal(session.run(None, FEEDS)[0], abs(X))


def test_its_kernels_are_shared_by_all_instances_of_a_type():
    assert device().kernel_registry() is device(device_id=1).kernel_registry()


def test_a_sequence_can_cross_to_the_device_and_back():
    nodes = [node("SequenceConstruct", ["x", "x"], ["s"]), node("SequenceInsert", ["s", "x"], ["t"])]
    [result] = open_session(make_model(nodes, FEEDS), device("SequenceInsert")).run(None, FEEDS)
    np.testing.assert_array_equal(result, [X, X, X])


class TestMistakesFailEveryTime:
    @pytest.fixture
    def sim(self):
        return device()

    @pytest.fixture
    def tensor(self, sim):
        return sim.get_allocator().empty(X.shape, X.dtype)

    def test_numpy_cannot_read_a_buffer(self, tensor):
        with pytest.raises(TypeError, match="must be copied"):
            np.asarray(tensor)

    def test_an_input_that_was_not_copied(self, sim):
        with pytest.raises(Fail, match="a copy is missing"):
            sim.execution_handle().load(X)

    def test_memory_that_was_never_written(self, sim, tensor):
        with pytest.raises(Fail, match="never written"):
            sim.execution_handle().load(tensor)

    def test_a_download_arrives_only_with_the_sync(self, sim, tensor):
        arrived = np.zeros_like(X)
        sim.copy_tensor(X, tensor, 0)
        sim.copy_tensor(tensor, arrived, 0)
        assert np.isnan(arrived).all()
        sim.sync()
        np.testing.assert_array_equal(arrived, X)

    def test_reading_what_another_queue_is_writing(self, sim, tensor):
        sim.copy_tensor(X, tensor, 1)
        with pytest.raises(Fail, match="a sync is missing"):
            sim.execution_handle().load(tensor)

    def test_overwriting_what_another_queue_is_reading(self, sim, tensor):
        sim.copy_tensor(X, tensor, 0)
        sim.sync()
        sim.execution_handle().load(tensor)
        with pytest.raises(Fail, match="a sync is missing"):
            sim.copy_tensor(X, tensor, 1)

    def test_changing_an_array_during_its_upload(self, sim, tensor):
        source = X.copy()
        sim.copy_tensor(source, tensor, 0)
        source += 1
        with pytest.raises(Fail, match="host memory changed"):
            sim.sync()
