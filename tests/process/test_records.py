"""A record behaves as the dataclass with the same fields and options does."""

import inspect
import pickle
from dataclasses import FrozenInstanceError, asdict, field, replace
from typing import ClassVar

import pytest

from ort_host.sdk import Record


class Point(Record):
    UNIT: ClassVar[str] = "m"
    x: int
    y: int = 0
    tags: tuple = field(default_factory=tuple, repr=False, kw_only=True)


class Labelled(Point, kw_only=True):
    label: str

    def __post_init__(self):
        if not self.label:
            raise ValueError("no label")


class Box(Record, eq=False, frozen=False):
    items: list = field(default_factory=list)


class Crate(Box):
    weight: int = 0


def test_fields_take_positions_keywords_and_defaults():
    assert asdict(Labelled(1, label="a")) == {"x": 1, "y": 0, "tags": (), "label": "a"}
    assert repr(Labelled(y=2, x=1, label="a", tags=(3,))) == "Labelled(x=1, y=2, label='a')"
    assert str(inspect.signature(Labelled)) == "(x, y=0, *, label, tags=())"
    assert Box().items is not Box().items


@pytest.mark.parametrize(
    ("args", "keywords"), [((), {}), ((1, 2, 3), {}), ((1,), {"x": 1}), ((1,), {"z": 1}), ((), {"z": 1})]
)
def test_arguments_that_do_not_fit_are_told_the_signature(args, keywords):
    with pytest.raises(TypeError, match=r"Point\(x, y=0, \*, tags=\(\)\)"):
        Point(*args, **keywords)


def test_records_of_one_class_are_equal_by_their_fields():
    assert len({Point(1), Point(1, 0), pickle.loads(pickle.dumps(Point(1)))}) == 1
    assert Point(1) != Point(1, tags=(2,)) and Point(1) != Labelled(1, label="a") and Point(1) != (1, 0, ())


def test_a_record_is_frozen_and_a_changed_copy_is_checked():
    point = Labelled(1, label="a")
    with pytest.raises(FrozenInstanceError):
        point.x = 2
    with pytest.raises(FrozenInstanceError):
        del point.x
    assert replace(point, x=2) == Labelled(2, label="a")
    with pytest.raises(ValueError, match="no label"):
        replace(point, label="")


def test_identity_and_mutability_are_inherited():
    crate = Crate()
    crate.weight = 3
    assert crate.weight == 3 and len({crate, crate, Crate(weight=3)}) == 2
