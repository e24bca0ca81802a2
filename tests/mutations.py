"""Damages valid models and their feeds at random. A seed always does the same damage."""

import random
import threading
from contextlib import suppress

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from onnx import ModelProto, TensorProto, helper, numpy_helper

import ort_host
from graphs import declare, make_model, node
from ort_host.errors import Error

INTEGERS = [-(2**63), -(2**31), -3, -2, -1, 0, 0, 1, 2, 3, 4, 5, 7, 9, 13, 2**31 - 1, 2**32, 2**40, 2**62, 2**63 - 1]
FLOATS = [0.0, -1.0, 0.5, 1e30, float("inf"), float("nan")]


def ones(*shape):
    return np.ones(shape, np.float32)


def convolutional():
    nodes = [
        node("Conv", ["x", "w", "b"], ["c"], pads=[1, 1, 1, 1], strides=[1, 1], dilations=[1, 1], group=1),
        node("BatchNormalization", ["c", "b", "b", "b", "b"], ["n"], epsilon=0.1),
        node("MaxPool", ["n"], ["p"], kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
        node("ConvTranspose", ["p", "w"], ["t"], strides=[2, 2], group=2),
        node("Mul", ["t", "two"], ["m"]),
        node("Resize", ["m", "", "scales"], ["r"], mode="linear"),
        node("SpaceToDepth", ["r"], ["s"], blocksize=2),
        node("Pad", ["s", "pads"], ["y"]),
    ]
    constants = {"w": ones(4, 8, 3, 3), "b": ones(4), "two": np.float32(2), "scales": np.float32([1, 1, 2, 2])}
    feeds = {"x": ones(1, 8, 6, 6)}
    return make_model(nodes, feeds, constants={**constants, "pads": [0, 0, 1, 1] * 2}), feeds


def transformer():
    nodes = [
        node("Gather", ["table", "ids"], ["x"], axis=0),
        node("ReduceMean", ["x"], ["mean"], axes=[-1]),
        node("Sub", ["x", "mean"], ["d"]),
        node("Pow", ["d", "two"], ["square"]),
        node("ReduceMean", ["square"], ["variance"], axes=[-1]),
        node("Add", ["variance", "half"], ["padded"]),
        node("Sqrt", ["padded"], ["spread"]),
        node("Div", ["d", "spread"], ["unit"]),
        node("Mul", ["unit", "gain"], ["normal"]),
        node("MatMul", ["normal", "w"], ["h"]),
        node("Div", ["h", "root"], ["a"]),
        node("Erf", ["a"], ["e"]),
        node("Add", ["e", "one"], ["f"]),
        node("Mul", ["h", "f"], ["g"]),
        node("Mul", ["g", "half"], ["gelu"]),
        node("Reshape", ["gelu", "heads"], ["r"]),
        node("Transpose", ["r"], ["t"], perm=[0, 2, 1, 3]),
        node("Transpose", ["t"], ["u"], perm=[0, 1, 3, 2]),
        node("Softmax", ["u"], ["y"], axis=-1),
    ]
    numbers = {name: np.float32(value) for name, value in {"one": 1, "two": 2, "half": 0.5, "root": 2**0.5}.items()}
    constants = {"table": ones(40, 8), "gain": ones(8), "w": ones(8, 8), "heads": [0, -1, 2, 4], **numbers}
    feeds = {"ids": np.array([[1, 2, 3]])}
    return make_model(nodes, feeds, constants=constants, opset=13), feeds


def shape_arithmetic():
    nodes = [
        node("Range", ["zero", "six", "one"], ["range"]),
        node("ConstantOfShape", ["size"], ["zeros"], value=numpy_helper.from_array(np.array([0]))),
        node("Tile", ["range", "size"], ["tiled"]),
        node("Concat", ["tiled", "zeros", "n"], ["all"], axis=0),
        node("Slice", ["all", "size", "end", "first", "size"], ["some"]),
        node("Split", ["some"], ["left", "right"], num_outputs=2),
        node("Cast", ["left"], ["real"], to=TensorProto.FLOAT),
        node("Unsqueeze", ["real", "first"], ["row"]),
        node("Shape", ["row"], ["shape"], start=0),
        node("Expand", ["row", "n"], ["wide"]),
        node("TopK", ["wide", "size"], ["y", "places"]),
    ]
    constants = {"zero": 0, "one": 1, "six": 6, "size": [2], "end": [14], "first": [0]}
    feeds = {"n": np.array([2, 1])}
    return make_model(nodes, feeds, ["y", "shape", "right"], constants), feeds


def control_flow():
    def body(nodes, inputs, outputs):
        declared = [[declare(name, value) for name, value in values.items()] for values in (inputs, outputs)]
        return helper.make_graph(nodes, "body", *declared)

    flag, pair = np.array(True), ones(2)
    then_branch, else_branch = (body([node(op, ["v"], [op])], {}, {op: pair}) for op in ("Neg", "Exp"))
    choice = node("If", ["go"], ["next"], then_branch=then_branch, else_branch=else_branch)
    loop = body([choice], {"i": np.array(0), "go": flag, "v": pair}, {"go": flag, "next": pair, "v": pair})
    scan = body([node("Add", ["sum", "row"], ["more"])], {"sum": pair, "row": pair}, {"more": pair})
    leak = node("LeakyRelu", ["a"], ["b"])
    leak.attribute.append(helper.make_attribute_ref("alpha", 1))
    function = helper.make_function("local", "Leak", ["a"], ["b"], [leak], [helper.make_opsetid("", 21)], ["alpha"])
    nodes = [
        node("Leak", ["x"], ["leaked"], domain="local", alpha=0.5),
        node("Loop", ["count", "flag", "leaked"], ["last", "rows"], body=loop),
        node("Scan", ["last", "rows"], ["total"], body=scan, num_scan_inputs=1),
        node("SplitToSequence", ["total"], ["parts"]),
        node("SequenceAt", ["parts", "index"], ["y"]),
    ]
    feeds = {"x": pair, "flag": flag}
    model = make_model(nodes, feeds, constants={"count": 3}, functions=[function])
    values, places = numpy_helper.from_array(np.array([1]), "index"), numpy_helper.from_array(np.array([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [1]))
    return model, feeds


ORIGINALS = [convolutional, transformer, shape_arithmetic, control_flow]


def fields_of(message):
    """Each field that is set, here or further down, with the message that holds it."""
    for field, value in message.ListFields():
        yield message, field
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for child in value if field.is_repeated else [value]:
                yield from fields_of(child)


def other_value(rng, field, fields):
    if field.type == FieldDescriptor.TYPE_STRING:
        texts = [getattr(owner, found.name) for owner, found in fields if found is field]
        return rng.choice(["", *(rng.choice(list(text) or [""]) if field.is_repeated else text for text in texts)])
    if field.type == FieldDescriptor.TYPE_BYTES:
        return rng.choice([b"", b"\xff", b"SAME_UPPER", b"cubic"])
    return rng.choice(FLOATS if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE) else INTEGERS)


def mutate_field(rng, model):
    fields = list(fields_of(model))
    numbers = [pair for pair in fields if pair[1].name in ("i", "ints", "f", "raw_data", "dims", "dim_value")]
    owner, field = rng.choice(numbers if numbers and rng.random() < 0.6 else fields)
    value = getattr(owner, field.name)
    with suppress(ValueError):  # The new value is out of the field's range.
        if field.name == "raw_data" and value:
            start = rng.randrange(0, len(value), 8)
            number = rng.choice(INTEGERS).to_bytes(8, "little", signed=True)
            owner.raw_data = (value[:start] + number + value[start + 8 :])[: len(value)]
        elif field.is_repeated:
            mutate_list(rng, value, field, fields)
        elif field.type == FieldDescriptor.TYPE_MESSAGE or rng.random() < 0.1:
            owner.ClearField(field.name)
        else:
            setattr(owner, field.name, other_value(rng, field, fields))


def mutate_list(rng, items, field, fields):
    position, choice = rng.randrange(len(items)), rng.random()
    if choice < 0.15:
        items.append(items[position])
    elif choice < 0.3 or field.type == FieldDescriptor.TYPE_MESSAGE:
        del items[position]
    else:
        items[position] = other_value(rng, field, fields)


def mutate_bytes(rng, data):
    position = rng.randrange(len(data))
    removed = rng.choice([0, 1, 1, 1, 1, 1, 2, len(data)])
    return data[:position] + rng.randbytes(1) + data[position + removed :]


def mutate_feeds(rng, feeds):
    name = rng.choice(list(feeds))
    value = np.asarray(feeds[name])
    extreme = np.full(value.shape, rng.choice(FLOATS if value.dtype.kind == "f" else INTEGERS)).astype(value.dtype)
    others = [extreme, extreme, value[..., None], value.ravel()[:0], value.astype(str), value.tolist(), [[1], [2, 3]]]
    changed = {**feeds, name: rng.choice([*others, None, "text", {}, [value], 2**70])}
    return rng.choice([changed, changed, changed, {}, {**feeds, "surplus": value}])


def mutant(seed, original, feeds):
    rng, model = random.Random(seed), ModelProto()
    model.CopyFrom(original)
    kind = rng.choice(["fields"] * 7 + ["bytes"] * 2 + ["feeds"])
    for _ in range(rng.choice([1, 1, 2, 3]) if kind == "fields" else 0):
        mutate_field(rng, model)
    data = model.SerializeToString()
    return mutate_bytes(rng, data) if kind == "bytes" else data, mutate_feeds(rng, feeds) if kind == "feeds" else feeds


def outcome(model, feeds, providers):
    """The word "result" or the name of one of our exceptions. Any other exception passes through."""
    options = ort_host.RunOptions()
    # A damaged Loop may be endless by the rules.
    timer = threading.Timer(1, setattr, [options, "terminate", True])
    try:
        session = ort_host.InferenceSession(model, ort_host.SessionOptions(log_severity_level=4), providers)
        timer.start()
        session.run(None, feeds, options)
    except Error as error:
        return type(error).__name__
    except ValueError as error:
        if "missing from the feed" not in str(error):
            raise
        return "ValueError"
    finally:
        timer.cancel()
    return "result"


def report(providers, seeds):
    """Prints each seed before it is tried, so that a crash or a hang shows which one it was."""
    originals = [build() for build in ORIGINALS]
    for model, feeds in originals:
        assert outcome(model, feeds, providers) == "result"
    for seed in seeds:
        print(seed, end=" ", flush=True)
        print(outcome(*mutant(seed, *originals[seed % len(originals)]), providers))
