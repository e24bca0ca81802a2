"""A model's inputs and outputs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy import ndarray

from ort_host._process.caching import cached_property
from ort_host._process.records import Record
from ort_host.errors import InvalidArgument
from ort_host.ir.types import UNKNOWN, Dimension
from ort_host.sdk import CPU, Device, Graph, ValueType
from ort_host.sdk._memory import device_of
from ort_host.session.tensors.feeds import Precedent, check_feed, holds_only_str, precedent_of


class NodeArg(Record):
    """An input or an output. A dimension is a size, a name or None, and an unknown rank gives `[]`."""

    name: str
    type: str
    shape: list[Dimension]

    def __hash__(self) -> int:
        return hash((self.name, self.type))


# A session gives out the same ones each time, so a shape is a copy, whose free sizes a program may fill in.
NodeArg.shape = property(lambda arg: list(vars(arg)["shape"]))  # type: ignore[assignment]


class NotAnOutput(InvalidArgument):
    """Some of `names` are not outputs of the model. They may still be values inside it."""

    names: list[str]


class Signature:
    def __init__(self, graph: Graph, devices: Collection[Device]) -> None:
        model = graph.model
        self.defaults = dict(model.input_defaults)
        self.input_types = {name: model.types.get(name, UNKNOWN) for name in graph.inputs}
        self.output_names = list(graph.outputs)
        self.output_types = [
            _output_type(model.declared_types.get(name, UNKNOWN), model.types.get(name, UNKNOWN))
            for name in graph.outputs
        ]
        absent = {name: None for name, value_type in self.input_types.items() if value_type.kind == "optional"}
        self._unfed: dict[str, Any] = {**absent, **self.defaults}
        self._required = self.input_types.keys() - self._unfed.keys()
        self._fetchable = frozenset(graph.outputs)
        self._devices = {CPU, *devices}
        self._precedents: dict[str, Precedent] = {}

    @property
    def required(self) -> list[str]:
        """The inputs that every feed must have."""
        return [name for name in self.input_types if name in self._required]

    @cached_property
    def inputs(self) -> Sequence[NodeArg]:
        return [_node_arg(*each) for each in self.input_types.items() if each[0] not in self.defaults]

    @cached_property
    def overridable(self) -> Sequence[NodeArg]:
        return [_node_arg(*each) for each in self.input_types.items() if each[0] in self.defaults]

    @cached_property
    def outputs(self) -> Sequence[NodeArg]:
        return list(map(_node_arg, self.output_names, self.output_types))

    def check_feeds(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """A checked value for every input. A feed of None counts as not given."""
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise InvalidArgument(f"the feed must map input names to values, but is {type(feeds).__name__}")
        if not feeds.keys() >= self._required:
            missing = [name for name in self.required if name not in feeds]
            raise ValueError(f"the inputs {missing} are missing from the feed, which has {list(feeds)}")
        checked = self._unfed.copy()
        for name, value in feeds.items():
            if type(value) is ndarray and name in self._precedents:
                dtype, is_text, rank, pick_fixed, fixed_sizes = self._precedents[name]
                is_alike = value.dtype == dtype and value.ndim == rank and pick_fixed(value.shape) == fixed_sizes
                if is_alike and (not is_text or holds_only_str(value)):
                    value = checked[name] = value.view()
                    value.setflags(write=False)
                    continue
            if value is not None or name in self._required:
                checked[name] = self.check_input(name, value)
        return checked

    def check_input(self, name: str, value: Any) -> Any:
        if name not in self.input_types:
            raise InvalidArgument(f"the model has no input {name!r}. Its inputs are {list(self.input_types)}.")
        checked = check_feed(name, value, self.input_types[name])
        if isinstance(checked, ndarray):
            self._precedents[name] = precedent_of(checked, self.input_types[name])
        elif (device := device_of(checked)) not in self._devices:
            raise InvalidArgument(f"input '{name}' is on {device}, but none of this session's providers is")
        return checked

    def check_outputs(self, output_names: Iterable[str] | None) -> Sequence[str]:
        """The names to fetch. No names mean every output."""
        if output_names is None:
            return self.output_names
        if isinstance(output_names, str) and output_names:
            raise InvalidArgument(f"output_names must be a list of names, such as [{output_names!r}]")
        names = list(output_names)
        if not self._fetchable.issuperset(names):
            unknown = next(name for name in names if name not in self._fetchable)
            error = NotAnOutput(f"the model has no output {unknown!r}. Its outputs are {self.output_names}.")
            error.names = names
            raise error
        return names or self.output_names


def _output_type(declared: ValueType, inferred: ValueType) -> ValueType:
    """What the model declares, with the sizes that it leaves free and inference found."""
    if not declared.is_known or (declared.shape is None and inferred.shape is not None):
        return inferred
    if not (declared.shape and inferred.shape and len(declared.shape) == len(inferred.shape)):
        return declared
    pairs = zip(declared.shape, inferred.shape, strict=True)
    shape = [found if isinstance(found, int) and not isinstance(size, int) else size for size, found in pairs]
    return replace(declared, shape=tuple(shape))


def _node_arg(name: str, value_type: ValueType) -> NodeArg:
    described = value_type.element if value_type.kind == "optional" and value_type.element else value_type
    return NodeArg(name, str(value_type), list(described.shape or ()))
