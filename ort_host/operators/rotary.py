"""What the attributes of the rotary embeddings mean."""

from collections.abc import Sequence

from ort_host._process.records import Record
from ort_host.errors import InvalidArgument
from ort_host.ir.graph import Node
from ort_host.operators.geometry import Size


class RotaryForm(Record):
    """Turns the first `width` elements of each head, or all for 0, in pairs of neighbours or of the two halves.

    `heads` is 0 where the node does not say. com.microsoft's operator is the one that `reads_wider_caches`.
    """

    interleaved: bool
    heads: int
    width: int
    reads_wider_caches: bool

    @classmethod
    def of(cls, node: Node) -> "RotaryForm":
        """Reads RotaryEmbedding of either domain. com.microsoft's `scale` has no effect, as in onnxruntime."""
        attributes = node.attributes
        if attributes.get("is_packed_batching"):
            raise NotImplementedError("'is_packed_batching' is not supported")
        heads, width = attributes.get("num_heads", 0), attributes["rotary_embedding_dim"]
        return cls(bool(attributes["interleaved"]), heads, width, bool(node.domain))

    def head_count(self, x: Sequence[Size], cos: Sequence[Size]) -> int:
        """How many heads an input of this shape has. Unless the node says, a head is what the caches can turn."""
        if len(x) == 4:
            return int(x[1])
        if self.heads or not self.reads_wider_caches:
            return self.heads
        if self.width:
            raise InvalidArgument("rotary_embedding_dim needs num_heads")
        return int(x[-1]) // max(2 * int(cos[-1]), 1)

    def pairs(self, head_size: Size, cos: Sequence[Size], sin: Sequence[Size]) -> int:
        """How many pairs of each head are turned, by as many first columns of caches of these shapes."""
        size = int(head_size)
        width = self.width or size
        if self.reads_wider_caches:
            fits = len(cos) == 2 and cos[1] in (width // 2, size // 2)
        else:
            fits = len(cos) >= 2 and 2 * cos[-1] == width
        if not fits or tuple(cos) != tuple(sin) or width > size:
            caches = f"caches of shapes {list(cos)} and {list(sin)}"
            raise InvalidArgument(f"{caches} cannot turn {width} of a head's {size} elements")
        return width // 2
