import gc
import weakref
from types import MappingProxyType

import ml_dtypes
import numpy as np
import pytest
from onnx import ModelProto, TensorProto, helper, save_model

import ort_host
from graphs import CPU, NUMPY, TESTING, declare, make_model, node, onnxruntime_session
from hosting import FEEDS, Claimer, X, chain, device, open_session
from ort_host import errors, sdk
from ort_host.engine.providers import discovery
from ort_host.engine.providers.distributions import EntryPoint


def passing(type_proto, op_type="Identity"):
    """A model with one input of any type."""
    model = make_model([node(op_type, ["x"], ["y"])], {})
    model.graph.input.append(helper.make_value_info("x", type_proto))
    return model


def tensor(element_type, shape=None):
    return helper.make_tensor_type_proto(element_type, shape)


def echo(value, type_proto):
    return open_session(passing(type_proto)).run(None, {"x": value})[0]


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    "type_proto",
    [
        tensor(TensorProto.FLOAT, [2, "n", None, -1]),
        tensor(TensorProto.STRING),
        helper.make_optional_type_proto(tensor(TensorProto.FLOAT, [2])),
        helper.make_sequence_type_proto(tensor(TensorProto.INT64, [2])),
    ],
)
def test_inputs_and_outputs_are_described_as_onnxruntime_describes_them(type_proto):
    model = passing(type_proto)
    model.graph.output[0].type.CopyFrom(type_proto)
    ours, theirs = (
        [(found.name, found.type, found.shape) for found in session.get_inputs() + session.get_outputs()]
        for session in (open_session(model), onnxruntime_session(model))
    )
    assert ours == theirs


def test_a_program_may_change_the_lists_that_describe_the_inputs():
    session = open_session(passing(tensor(TensorProto.FLOAT, ["batch", 3])))
    session.get_inputs().pop().shape[0] = 1
    assert [found.shape for found in session.get_inputs()] == [["batch", 3]]


@pytest.mark.parametrize(
    ("fed", "element_type", "expected"),
    [
        ([[1, 2]], TensorProto.INT32, np.array([[1, 2]], np.int32)),
        (X.T, TensorProto.FLOAT, X.T),
        (np.broadcast_to(X, (2, 2, 3)), TensorProto.FLOAT, np.stack([X, X])),
        (X[:0], TensorProto.FLOAT, X[:0]),
        (X.astype(">f4"), TensorProto.FLOAT, X),
        (np.array(3), TensorProto.INT64, np.array(3)),
        (np.int64(3), TensorProto.INT64, np.array(3)),
        (X.astype(ml_dtypes.bfloat16), TensorProto.BFLOAT16, X.astype(ml_dtypes.bfloat16)),
        (np.array(["é", "bc"]), TensorProto.STRING, np.array(["é", "bc"], object)),
        (np.array(["é", b"bc"], object), TensorProto.STRING, np.array(["é", "bc"], object)),
        (["é", "bc"], TensorProto.STRING, np.array(["é", "bc"], object)),
        (ort_host.OrtValue.ortvalue_from_numpy(X), TensorProto.FLOAT, X),
    ],
)
def test_feeds_come_in_many_forms_in_any_mapping(fed, element_type, expected):
    session = open_session(passing(tensor(element_type)))
    for _ in range(2):
        [result] = session.run(None, MappingProxyType({"x": fed}))
        np.testing.assert_array_equal(result, expected, strict=True)
        assert type(result) is np.ndarray and result.flags.c_contiguous and result.flags.writeable


def test_an_optional_may_be_none_or_absent():
    session = open_session(passing(helper.make_optional_type_proto(tensor(TensorProto.FLOAT)), "OptionalHasElement"))
    assert [session.run(None, feeds)[0] for feeds in ({}, {"x": None}, FEEDS)] == [False, False, True]


def test_a_sequence_is_a_list_of_arrays_of_the_callers_own():
    [first, second] = echo([X, X], helper.make_sequence_type_proto(tensor(TensorProto.FLOAT)))
    np.testing.assert_array_equal(first, X)
    assert not np.shares_memory(first, X) and not np.shares_memory(first, second)


def test_none_and_an_empty_list_fetch_every_output_and_names_set_the_order():
    session = open_session(chain("Neg", "Abs", outputs=["v0", "v1"]))
    np.testing.assert_array_equal(session.run([], FEEDS), [-X, abs(X)])
    np.testing.assert_array_equal(session.run(["v1", "v0"], FEEDS), session.run(None, FEEDS)[::-1])


def test_outputs_share_memory_with_no_input_weight_other_output_or_later_run():
    nodes = [node("Neg", ["x"], ["a"]), node("Flatten", ["a"], ["b"]), node("Flatten", ["w"], ["c"])]
    session = open_session(make_model(nodes, FEEDS, ["x", "w", "a", "b", "c"], {"w": X}))
    feed = X.copy()
    for _ in range(2):
        for output, expected in zip(session.run(None, {"x": feed}), [X, X, -X, -X, X], strict=True):
            np.testing.assert_array_equal(output, expected)
            output.fill(0)
    assert feed.flags.writeable


@pytest.mark.parametrize("kind", [tuple, iter, np.array, dict.fromkeys])
def test_output_names_may_be_any_iterable(kind):
    np.testing.assert_array_equal(open_session(chain("Neg")).run(kind(["v0", "v0"]), FEEDS)[0], -X)


@pytest.mark.parametrize(
    ("providers", "options"), [([CPU], [None]), ([CPU], {"use_arena": 1}), ([(CPU, None)], None), (None, [{}])]
)
def test_provider_options_may_be_written_as_loosely_as_for_onnxruntime(providers, options):
    assert ort_host.InferenceSession(chain("Neg"), None, providers, options).get_providers()[-1] == CPU


def test_an_initializer_that_is_an_input_is_hidden_and_can_be_overridden():
    model = make_model([node("Neg", ["w"], ["y"])], FEEDS, constants={"w": X})
    model.graph.input.append(declare("w", X))
    session = ort_host.InferenceSession(model, providers=[NUMPY])
    assert [found.name for found in session.get_inputs() + session.get_overridable_initializers()] == ["x", "w"]
    np.testing.assert_array_equal(session.run(None, {**FEEDS, "w": -X}) + session.run(None, FEEDS), [X, -X])


@pytest.mark.parametrize(
    ("names", "feeds", "error", "message"),
    [
        (None, {}, ValueError, r"\['x'\] are missing"),
        (None, {"x": X.astype(np.int32)}, errors.InvalidArgument, r'is int32, .* Pass x.astype\("float32"\)'),
        (None, {"x": X[0]}, errors.InvalidArgument, r"shape \[3\], but the model takes \[2, 3\]"),
        (None, {"x": X.T}, errors.InvalidArgument, r"shape \[3, 2\]"),
        (None, {"x": [[1], [2, 3]]}, errors.InvalidArgument, "cannot be read as"),
        (None, {"x": None}, errors.InvalidArgument, "is NoneType"),
        (None, {"x": X, "y": X}, errors.InvalidArgument, "no input 'y'"),
        (None, [X], errors.InvalidArgument, "must map input names"),
        (["y"], FEEDS, errors.InvalidArgument, "no output 'y'"),
        ([ort_host.NodeArg("v0", "tensor(float)", [2, 3])], FEEDS, errors.InvalidArgument, "no output NodeArg"),
        ("v0", FEEDS, errors.InvalidArgument, "list of names"),
    ],
)
def test_a_wrong_call_names_the_cause_and_leaves_the_session_usable(names, feeds, error, message):
    session = open_session(chain("Neg"))
    session.run(None, FEEDS)
    with pytest.raises(error, match=message):
        session.run(names, feeds)
    np.testing.assert_array_equal(session.run(None, FEEDS)[0], -X)


def faulty(*nodes, opset=21, **feeds):
    feeds = {"x": X} | {name: np.array(value) for name, value in feeds.items()}
    return make_model(list(nodes), feeds, opset=opset, dynamic=True), feeds


@pytest.mark.parametrize(
    ("source", "feeds", "error", "message"),
    [
        (*faulty(node("Gather", ["x", "i"], ["y"]), i=[9]), errors.InvalidArgument, "Gather.*9"),
        (*faulty(node("Add", ["x", "t"], ["y"]), t=X.T), errors.Fail, "Add.*broadcast"),
        (*faulty(node("Reshape", ["x", "s"], ["y"]), s=[5]), errors.Fail, "Reshape.*5"),
        (*faulty(node("Negate", ["x"], ["y"])), errors.InvalidGraph, "Negate"),
        (*faulty(node("Not", ["x"], ["y"])), errors.InvalidGraph, r"Not.*tensor\(float\)"),
        (*faulty(node("Odd", ["x"], ["y"], domain="acme")), errors.Fail, "acme.Odd"),
        (*faulty(node("Neg", ["y"], ["a"]), node("Neg", ["a"], ["y"])), errors.Fail, "cycle"),
        (*faulty(node("Neg", ["x"], ["y"]), opset=99), errors.Fail, "99"),
        (ModelProto(), {}, errors.InvalidArgument, "empty"),
        ("missing.onnx", {}, errors.NoSuchFile, "missing.onnx"),
        (b"\xff\xff\xff", {}, errors.InvalidProtobuf, "ONNX"),
    ],
)
def test_each_fault_raises_the_class_that_onnxruntime_raises(source, feeds, error, message):
    with pytest.raises(error, match=message) as raised:
        open_session(source).run(None, feeds)
    assert raised.type is error


def test_a_config_entry_says_where_the_external_data_of_bytes_lies(tmp_path):
    model = make_model([node("Add", ["x", "w"], ["y"])], FEEDS, constants={"w": X})
    save_model(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    config = {"session.model_external_initializers_file_folder_path": str(tmp_path)}
    session = open_session((tmp_path / "model.onnx").read_bytes(), config=config)
    np.testing.assert_array_equal(session.run(None, FEEDS)[0], 2 * X)


def test_terminate_stops_a_run_before_its_next_node():
    options, kernels, calls = ort_host.RunOptions(), sdk.KernelRegistry(CPU), []

    @kernels.op("Neg", since=13)
    def terminate(x):
        calls.append(sdk.current_run().config["tag"])
        options.terminate = True
        return x

    options.add_run_config_entry("tag", "mine")
    with pytest.raises(errors.Fail, match="terminate"):
        open_session(chain("Neg", "Neg"), registries=[kernels]).run(None, FEEDS, options)
    assert calls == ["mine"]


def test_each_value_is_freed_after_its_last_use(no_collector):
    kernels, made, alive = sdk.KernelRegistry(CPU), [], []

    @kernels.op("Neg", since=13)
    def watch(x):
        alive.append([index for index, reference in enumerate(made) if reference() is not None])
        made.append(weakref.ref(result := -x))
        return result

    reads = ["x", "v0", "v0", "v2", "v3"]  # Nothing reads v1.
    nodes = [node("Neg", [read], [f"v{index}"]) for index, read in enumerate(reads)]
    open_session(make_model(nodes, FEEDS), registries=[kernels]).run(None, FEEDS)
    assert alive == [[], [0], [0], [2], [3]]


class Stateful(Claimer):
    def __init__(self, events, *groups):
        super().__init__(*groups)
        self.events = events

    def compile(self, fused_nodes):
        return [self._info(fused.graph.nodes[0].name) for fused in fused_nodes]

    def _info(self, name):
        def create():
            if name == "n2":
                raise MemoryError
            self.events.append(f"create {name}")
            return name

        def release(state):
            self.events.append(f"release {state}")
            raise OSError("a failing release does not keep the others from theirs")

        return sdk.NodeComputeInfo(lambda state, x: [x + len(state)], create, release)


def test_states_are_created_once_and_released_as_soon_as_the_session_is_dropped(no_collector):
    session = open_session(chain("Neg", "Neg"), Stateful(events := [], ["n0"], ["n1"]))
    np.testing.assert_array_equal(session.run(None, FEEDS) + session.run(None, FEEDS), [X + 4] * 2)
    assert events == ["create n0", "create n1"]
    del session
    assert events[2:] == ["release n1", "release n0"]


def test_states_are_released_when_creation_fails_half_way(no_collector):
    events = []
    with pytest.raises(errors.EPFail, match="create_state that raised MemoryError") as raised:
        open_session(chain("Neg", "Neg", "Neg"), Stateful(events, ["n0"], ["n2"]))
    assert raised.traceback and events == ["create n0", "release n0"]


def test_providers_and_weights_go_with_their_session(no_collector):
    kernels, watched = sdk.KernelRegistry(CPU), []

    @kernels.factory("Mul", since=14)
    def multiply(info):
        watched.extend(map(weakref.ref, (info.try_get_constant_input(1), *info.context.execution_providers)))
        return lambda x, w: x * w * info.attributes.get("scale", 1)

    model = make_model([node("Mul", ["x", "w"], ["a"]), node("Neg", ["a"], ["b"])], FEEDS, constants={"w": X})
    session = open_session(model, device("Neg"), registries=[kernels])
    session.run(None, FEEDS)
    assert [reference() is not None for reference in watched] == [True] * 3
    del session
    assert [reference() for reference in watched] == [None] * 3


def test_a_session_that_its_own_provider_refers_to_is_still_collected():
    provider = Stateful(events := [], ["n0"])
    provider.session = open_session(chain("Neg"), provider, device())
    del provider
    gc.collect()
    assert events == ["create n0", "release n0"]


def test_the_cpu_provider_is_appended_and_a_bare_name_is_one_provider():
    assert ort_host.InferenceSession(chain("Neg"), providers=TESTING).get_providers() == [TESTING, CPU]
    with pytest.warns(UserWarning, match="Duplicate provider"):
        assert open_session(chain("Neg"), CPU, TESTING, CPU).get_providers() == [CPU, TESTING]


@pytest.mark.parametrize("forced", ["", TESTING])
def test_a_provider_that_is_listed_twice_keeps_its_first_entry_with_a_warning(monkeypatch, forced):
    monkeypatch.setenv("ORT_HOST_PROVIDERS", forced)
    providers = [(TESTING, {"ops": "Neg"}), (TESTING, {"ops": "Abs"})]
    with pytest.warns(UserWarning, match=f"Duplicate provider '{TESTING}'") as caught:
        session = ort_host.InferenceSession(chain("Neg"), providers=providers)
    assert caught[0].filename == __file__
    assert session.get_provider_options() == {TESTING: {"ops": "Neg"}, CPU: {}}
    assert [part.ep_name for part in session.get_provider_graph_assignment_info()] == [TESTING]


@pytest.mark.filterwarnings("error")
def test_entries_that_options_give_types_of_their_own_are_no_duplicates():
    session = open_session(chain("Neg"), (TESTING, {"name": "A"}), (TESTING, {"name": "B"}))
    assert session.get_provider_options() == {"A": {"name": "A"}, "B": {"name": "B"}, CPU: {}}


def test_of_two_distributions_with_one_provider_type_the_first_counts(monkeypatch, caplog):
    found = [EntryPoint("Acme", f"{module}:Provider", module) for module in ("first", "second")]
    monkeypatch.setattr(discovery, "entry_points", lambda group: found)
    assert discovery.installed_providers.__wrapped__()["Acme"].distribution == "first"
    assert "Acme from second is left out" in caplog.text


def test_an_unavailable_provider_gives_a_warning_and_the_rest_is_used():
    with pytest.warns(UserWarning, match="'CudaExecutionProvider' is left out") as caught:
        session = ort_host.InferenceSession(chain("Neg"), providers=["CudaExecutionProvider", TESTING])
    assert session.get_providers() == [TESTING, CPU]
    assert caught[0].filename == __file__


def test_the_environment_overrides_the_list_and_keeps_its_options(monkeypatch):
    monkeypatch.setenv("ORT_HOST_PROVIDERS", TESTING)
    session = ort_host.InferenceSession(chain("Neg"), None, [CPU, TESTING], [{}, {"ops": "Neg"}])
    assert [part.ep_name for part in session.get_provider_graph_assignment_info()] == [TESTING]


def test_two_instances_of_one_type_are_refused():
    with pytest.raises(errors.Fail, match="Sim has already been added"):
        open_session(chain("Neg"), device(), device(device_id=1))


def test_the_log_severity_of_a_session_silences_its_warnings(caplog):
    ort_host.InferenceSession(
        chain("Neg"), ort_host.SessionOptions(log_severity_level=3), [device("Neg", fail="compile")]
    )
    assert not caplog.records
