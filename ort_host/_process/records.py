"""Dataclasses that cost next to nothing to define."""

from collections.abc import Callable
from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields
from inspect import Parameter, Signature, signature
from operator import attrgetter
from typing import Any, ClassVar, dataclass_transform

_Layout = tuple[set[str], list[str], dict[str, Any], dict[str, Callable[[], Any]]]


class _OwnSignature:
    """What `inspect.signature` finds on the class, and not on a record that can be called."""

    def __get__(self, record: object, cls: type["Record"]) -> Signature | None:
        if record is not None or not hasattr(cls, "_layout"):
            return None
        names, positional, defaults, factories = cls._layout
        defaults = defaults | {name: make() for name, make in factories.items()}
        kinds = dict.fromkeys(positional, Parameter.POSITIONAL_OR_KEYWORD)
        return Signature(
            [
                Parameter(name, kinds.get(name, Parameter.KEYWORD_ONLY), default=defaults.get(name, Parameter.empty))
                for name in (*positional, *sorted(names - kinds.keys()))
            ]
        )


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Record:
    """A subclass is a dataclass, frozen by default, whose options are class keywords. It inherits `eq` and `frozen`.

    `@dataclass` compiles up to six methods for each class as it is imported, which would be a quarter of a warm start.
    Records share theirs.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    __signature__ = _OwnSignature()
    _layout: ClassVar[_Layout]
    """The names of all arguments and of the positional ones, then the defaults and their factories."""
    _shown: ClassVar[list[str]]
    _compared: ClassVar["attrgetter[object]"]

    def __init_subclass__(cls, *, eq: bool = True, frozen: bool = True, kw_only: bool = False) -> None:
        super().__init_subclass__()
        cls.__doc__ = cls.__doc__ or cls.__name__  # Or `dataclass` would make one from the signature.
        declared = fields(dataclass(init=False, repr=False, eq=False, kw_only=kw_only)(cls))
        taken = [each for each in declared if each.init]
        cls._layout = (
            {each.name for each in taken},
            [each.name for each in taken if not each.kw_only],
            {each.name: each.default for each in taken if each.default is not MISSING},
            {each.name: each.default_factory for each in taken if each.default_factory is not MISSING},
        )
        cls._shown = [each.name for each in declared if each.repr]
        cls._compared = attrgetter("__class__", *(each.name for each in declared if each.compare))
        if not eq:
            cls.__eq__, cls.__hash__ = object.__eq__, object.__hash__  # type: ignore[method-assign]
        if not frozen:
            cls.__setattr__, cls.__delattr__ = object.__setattr__, object.__delattr__  # type: ignore[assignment]

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        names, positional, defaults, factories = self._layout
        values = given = dict(zip(positional, args), **kwargs) if args else kwargs  # noqa: B905
        if len(given) < len(names):
            values = defaults | given
            for name in factories:
                if name not in given:
                    values[name] = factories[name]()
        if len(values) != len(names) or len(given) != len(args) + len(kwargs) or not names.issuperset(kwargs):
            raise TypeError(f"the arguments do not fit {type(self).__name__}{signature(type(self))}")
        object.__setattr__(self, "__dict__", values)
        self.__post_init__()

    def __post_init__(self) -> None:
        pass

    def __setattr__(self, name: str, value: object = None) -> None:
        raise FrozenInstanceError(f"cannot change {name!r} of a {type(self).__name__}")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:
        return self._compared(self) == self._compared(other) if type(self) is type(other) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._compared(self))

    def __repr__(self) -> str:
        shown = [f"{name}={getattr(self, name)!r}" for name in self._shown]
        return f"{type(self).__qualname__}({', '.join(shown)})"
