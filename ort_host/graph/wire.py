"""Takes the large weights out of a serialized model before protobuf sees it.

Protobuf would keep a copy of every weight for as long as any part of the model lives. So each large `raw_data` is
replaced here by its place in the file, and later read straight into its own array.
"""

from collections.abc import Iterator
from mmap import mmap

from google.protobuf.message import DecodeError
from onnx import StringStringEntryProto, TensorProto

SPAN_KEY = "ort_host.span"

_LARGE = 1024
_MAX_DEPTH = 200
_LENGTH_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
# For each message that can lead to a tensor: its field numbers, and the messages in them.
_CHILDREN = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
# Fields that repeat for each element of a list. A message with one holds no `raw_data`, and is slow to scan.
_LISTS = {"attribute": (7, 8, 9), "tensor": (4, 5, 6, 7, 10, 11)}


def strip_weights(data: bytes | mmap) -> bytes:
    """The same model, with an `external_data` entry `SPAN_KEY` = "offset:length" for each large `raw_data`."""
    return _strip(data, 0, len(data), "model", 0)


def _strip(data: bytes | mmap, start: int, stop: int, message: str, depth: int) -> bytes:
    if depth > _MAX_DEPTH:
        raise DecodeError("its messages are nested too deeply")
    pieces, kept_from = [], start
    for number, begin, payload, end in _large_fields(data, start, stop, _LISTS.get(message, ())):
        if message == "tensor" and number == _RAW_DATA:
            span = StringStringEntryProto(key=SPAN_KEY, value=f"{payload}:{end - payload}")
            replacement = TensorProto(external_data=[span]).SerializeToString()
        elif number in _CHILDREN[message]:
            child = _strip(data, payload, end, _CHILDREN[message][number], depth + 1)
            replacement = _encode_varint(number << 3 | _LENGTH_DELIMITED) + _encode_varint(len(child)) + child
        else:
            continue
        pieces += [data[kept_from:begin], replacement]
        kept_from = end
    return b"".join([*pieces, data[kept_from:stop]])


def _large_fields(
    data: bytes | mmap, position: int, stop: int, lists: tuple[int, ...]
) -> Iterator[tuple[int, int, int, int]]:
    """Each large field's number, start, payload start and end, up to the first field in `lists`."""
    while position < stop:
        begin = position
        key, payload = _decode_varint(data, position, stop)
        if key >> 3 in lists:
            return
        wire_type, length = key & 7, 0
        if wire_type == _LENGTH_DELIMITED:
            length, payload = _decode_varint(data, payload, stop)
            position = payload + length
        elif wire_type in _FIXED_WIDTHS:
            position = payload + _FIXED_WIDTHS[wire_type]
        elif wire_type == 0:
            _, position = _decode_varint(data, payload, stop)
        else:
            raise DecodeError(f"byte {begin} starts no protobuf field")
        if position > stop:
            raise DecodeError(f"it ends {position - stop} bytes early, so it may be truncated")
        if length >= _LARGE:
            yield key >> 3, begin, payload, position


def _decode_varint(data: bytes | mmap, start: int, stop: int) -> tuple[int, int]:
    value = 0
    for position in range(start, min(stop, start + 10)):
        value |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return value, position + 1
    raise DecodeError(f"the number at byte {start} does not end, so it may be truncated")


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
