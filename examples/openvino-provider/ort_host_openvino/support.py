"""The nodes on which OpenVINO gives the answers that ONNX asks for."""

import numpy as np

from ort_host.sdk import GraphViewer, Node

OPSETS = range(11, 26)

OPERATORS = {
    *("Abs", "Add", "Div", "Exp", "Mul", "Neg", "Sqrt", "Sub"),
    *("Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Softmax", "Tanh"),
    *("Conv", "Gemm", "MatMul", "AveragePool", "GlobalAveragePool", "MaxPool"),
    *("BatchNormalization", "LayerNormalization", "ReduceMean", "ReduceSum"),
    *("Concat", "Flatten", "Reshape", "Transpose"),
}

UNSUPPORTED_SETTINGS = ("ceil_mode", "noop_with_empty_axes", "training_mode")


def objection(graph: GraphViewer, node: Node) -> str | None:
    if node.domain or node.op_type not in OPERATORS:
        return f"{node.op_type} is not handed to OpenVINO"
    if node.opset not in OPSETS:
        return f"only opsets {OPSETS[0]} to {OPSETS[-1]} are handed to OpenVINO"
    if any(node.outputs[1:]):
        return "only the first output is supported"
    if setting := next(filter(node.attributes.get, UNSUPPORTED_SETTINGS), None):
        return f"{setting} is not supported"
    # OpenVINO narrows 64-bit numbers to 32 bits, so integers are safe only as constant axes and sizes.
    data = [name for position, name in enumerate(node.inputs) if name and not (position and graph.is_constant(name))]
    if any(graph.type_of(name).dtype != np.float32 for name in data):
        return "only float32 inputs are supported"
    return None
