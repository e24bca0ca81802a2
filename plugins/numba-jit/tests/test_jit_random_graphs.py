"""Seeded random graphs, each run on several awkward sizes in one session."""

import random

import numpy as np
import pytest
from onnx import TensorProto

from graphs import make_model, node
from jit import AWKWARD_SIZES, HOST, OTHER_WIDTHS, check


class RandomGraph:
    """Shapes are tuples of ints and labels. Only sizes with one label are known to be equal."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.nodes, self.constants = [], {}
        sizes = ["a", "b", "c", 1, 3, 8, 17]
        self.inputs = {"x": tuple(self.random.sample(sizes, self.random.randint(1, 4)))}
        self.shapes = dict(self.inputs)
        steps = [self.unary, self.binary, self.binary, self.where, self.transpose, self.slice, self.merge, self.reduce]
        steps += [self.concat, self.softmax, self.matmul, self.gather, self.unsqueeze, self.shape_of, self.norm]
        while len(self.nodes) < 9:
            name = self.random.choice([*self.shapes][-3:])
            self.random.choice(steps)(name, self.shapes[name], self.random.randrange(len(self.shapes[name])))
        self.add("Neg", [[*self.shapes][-1]], ())
        self.outputs = list({[*self.shapes][-1]: 0, self.random.choice([*self.shapes][len(self.inputs) :]): 0})
        self.outputs = [name for name in self.outputs if name not in self.inputs]

    def feeds(self):
        sizes = {label: self.random.choice(AWKWARD_SIZES) for label in "abc"}
        return {name: self.floats([sizes.get(size, size) for size in shape]) for name, shape in self.inputs.items()}

    def floats(self, shape):
        # Multiples of 1/8 keep most sums exact, so that comparisons cannot flip on rounding.
        return (self.numbers.integers(-16, 17, shape) / 8).astype(np.float32)

    def add(self, op_type, inputs, shape=None, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(node(op_type, inputs, [name], **attributes))
        if shape is not None:
            self.shapes[name] = tuple(shape)
        return name

    def constant(self, value):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value)
        return name

    def fresh(self, shape, axis):
        return (*shape[:axis], f"n{len(self.nodes)}", *shape[axis + 1 :])

    def fed(self, shape):
        """A new input or weight that broadcasts to `shape`."""
        own = [size if size in ("a", "b", "c") or isinstance(size, int) else 1 for size in shape]
        own = [self.random.choice([size, size, 1]) for size in own[self.random.randrange(len(own)) :]]
        if all(isinstance(size, int) for size in own):
            return self.constant(self.floats(own))
        name = f"x{len(self.inputs)}"
        self.inputs[name] = tuple(own)
        return name

    def partner(self, shape):
        return self.random.choice([name for name in self.shapes if self.shapes[name] == shape] + [None]) or self.fed(
            shape
        )

    def unary(self, x, shape, axis):
        self.add(self.random.choice(["Relu", "Abs", "Tanh", "Sigmoid", "Erf", "HardSwish", "Gelu", "Elu"]), [x], shape)

    def binary(self, x, shape, axis):
        self.add(self.random.choice(["Add", "Sub", "Mul", "Max", "Min"]), [self.partner(shape), x], shape)

    def where(self, x, shape, axis):
        chosen = self.add("Less", [self.fed(shape), self.fed(shape)])
        self.add("Where", [chosen, x, self.partner(shape)], shape)

    def transpose(self, x, shape, axis):
        perm = self.random.sample(range(len(shape)), len(shape))
        self.add("Transpose", [x], [shape[axis] for axis in perm], perm=perm)

    def slice(self, x, shape, axis):
        bounds = self.random.choice([(1, 99, 1), (0, -1, 2), (-1, -99, -1), (-3, 99, 1), (0, 99, 3), (5, 0, -2)])
        operands = [self.constant([value]) for value in (bounds[0], bounds[1], axis, bounds[2])]
        self.add("Slice", [x, *operands], self.fresh(shape, axis))

    def merge(self, x, shape, axis):
        self.add("Flatten", [x], [f"n{len(self.nodes)}", f"m{len(self.nodes)}"], axis=axis)

    def unsqueeze(self, x, shape, axis):
        if len(shape) < 5:
            self.add("Unsqueeze", [x, self.constant([axis])], [*shape[:axis], 1, *shape[axis:]])

    def reduce(self, x, shape, axis):
        axes = sorted({axis, self.random.randrange(len(shape))})
        kept = [1 if position in axes else size for position, size in enumerate(shape)]
        op_type = self.random.choice(["ReduceSum", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"])
        reduced = self.add(op_type, [x, self.constant(axes)])
        self.add("Clip", [reduced, self.constant(np.float32(-4)), self.constant(np.float32(4))], kept)

    def concat(self, x, shape, axis):
        self.add("Concat", [x, self.add("Relu", [x])], self.fresh(shape, axis), axis=axis)

    def softmax(self, x, shape, axis):
        self.add(self.random.choice(["Softmax", "LogSoftmax"]), [x], shape, axis=axis)

    def norm(self, x, shape, axis):
        self.add("LayerNormalization", [x, self.fed(shape[-1:])], shape, epsilon=0.5)

    def matmul(self, x, shape, axis):
        if isinstance(shape[-1], int):
            columns = self.random.choice([1, 8, 17, 24])
            self.add("MatMul", [x, self.constant(self.floats([shape[-1], columns]))], [*shape[:-1], columns])
        elif len(shape) > 1:
            flipped = self.add("Transpose", [x], perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
            self.add("Softsign", [self.add("MatMul", [x, flipped])], [*shape[:-1], shape[-2]])

    def gather(self, x, shape, axis):
        if isinstance(shape[axis], int):
            indices = self.constant(self.numbers.integers(-shape[axis], shape[axis], 9))
            self.add("Gather", [x, indices], [*shape[:axis], 9, *shape[axis + 1 :]], axis=axis)

    def shape_of(self, x, shape, axis):
        size = self.add("Gather", [self.add("Shape", [x]), self.constant(axis)])
        count = self.add("Range", [self.constant(0), size, self.constant(1)])
        ramp = self.add("Sin", [self.add("Cast", [count], to=TensorProto.FLOAT)])
        if axis < len(shape) - 1:
            ramp = self.add("Unsqueeze", [ramp, self.constant(range(1, len(shape) - axis))])
        self.add("Add", [x, ramp], shape)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_gives_the_cpu_providers_results(seed):
    graph = RandomGraph(seed)
    feeds = [graph.feeds() for _ in range(5)]
    model = make_model(graph.nodes, feeds[0], graph.outputs, graph.constants, dynamic=True)
    check(model, *feeds, target=[HOST, HOST, *OTHER_WIDTHS][seed % 4], tolerance=5e-5)
