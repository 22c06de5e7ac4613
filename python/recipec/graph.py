"""Writes the nodes of a graph, as one writes the `forward` of a PyTorch module.

A method that takes a name makes a node of that name, which also names its parameters. The host
checks the widths, and fills in the options that are left out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Unpack

from .schema import (
    Activation,
    Axis,
    Mlp,
    Node,
    Norm,
    NormKind,
    NormScale,
    Operation,
    RopeFactors,
    RopeScaling,
)

__all__ = ["Tensor", "nodes"]


def nodes(forward: Callable[["Tensor"], "Tensor"]) -> list[Node]:
    """The nodes that `forward` applies to its input."""
    traced: list[Node] = []
    start = Tensor("input", traced)
    output = forward(start)
    start._require_same_list(output)
    # A list ends in its result.
    if output.name != (traced[-1]["name"] if traced else start.name):
        output.scale(1.0)
    return traced


@dataclass(frozen=True, eq=False)
class Tensor:
    """A matrix with a row for each token, inside `nodes`. `+` and `*` work number by number."""

    name: str
    _nodes: list[Node]

    def read(self, name: str) -> "Tensor":
        """A value from outside this list: one that was published, or the encoder's `source`."""
        return Tensor(name, self._nodes)

    def publish(self) -> "Tensor":
        """Let later layers read it by its name."""
        for node in self._nodes:
            if node["name"] == self.name:
                node["publish"] = True
                return self
        raise ValueError(f"`{self.name}` is no node of this list: publish `.named(NAME)` of it")

    def named(self, name: str) -> "Tensor":
        """The same numbers under a name, by which they can be published."""
        return self.apply(name, Operation(kind="scale", factor=1.0))

    def apply(self, name: str, op: Operation, *others: "Tensor") -> "Tensor":
        """Any operation, on this value and then `others`."""
        self._require_same_list(*others)
        if name == "input":
            raise ValueError("`input` is the list's own input: name the node otherwise")
        self._nodes.append(Node(name=name, inputs=[each.name for each in (self, *others)], op=op))
        return self.read(name)

    def linear(
        self,
        name: str,
        outputs: int,
        *,
        bias: bool = False,
        residual: bool = False,
        without_adapter: bool = False,
    ) -> "Tensor":
        """A projection. One that ends a branch is `residual`, and starts with smaller weights."""
        op = Operation(kind="linear", outputs=outputs, bias=bias, residual=residual)
        if without_adapter:
            op["without_adapter"] = True
        return self.apply(name, op)

    def norm(
        self,
        name: str,
        kind: NormKind,
        *,
        eps: float,
        bias: bool = False,
        scale: NormScale = "weight",
        group: int | None = None,
    ) -> "Tensor":
        """Of each row, or of each run of `group` numbers, such as a head."""
        norm = Norm(kind=kind, eps=eps, bias=bias)
        return self.apply(name, Operation(kind="norm", norm=norm, scale=scale, group=group))

    def weight(self, name: str, shape: Sequence[int]) -> "Tensor":
        """Multiply each row by learned numbers, which start at 1 and are stored in `shape`."""
        return self.apply(name, Operation(kind="weight", shape=list(shape)))

    def activation(self, function: Activation) -> "Tensor":
        return self._unnamed(Operation(kind="activation", function=function))

    def scale(self, factor: float) -> "Tensor":
        return self._unnamed(Operation(kind="scale", factor=factor))

    def stored_scale(self, name: str) -> "Tensor":
        """Multiply by a stored number, which is never trained."""
        return self.apply(name, Operation(kind="stored_scale"))

    def clamp(self, name: str) -> "Tensor":
        """Keep each number between two stored ones."""
        return self.apply(name, Operation(kind="clamp"))

    def standardize(self, name: str) -> "Tensor":
        """Subtract a stored row, and multiply by another."""
        return self.apply(name, Operation(kind="standardize"))

    def scale_by_position(self, beta: float, length: int) -> "Tensor":
        """Multiply each row by 1 + beta * ln(1 + position // length)."""
        return self._unnamed(Operation(kind="scale_by_position", beta=beta, length=length))

    def dropout(self, name: str, probability: float = 0.0) -> "Tensor":
        """With a probability of 0 it costs nothing, and a recipe's `dropout` can turn it on."""
        return self.apply(name, Operation(kind="dropout", probability=probability))

    def slice(self, start: int, stop: int, *, heads: int = 1) -> "Tensor":
        """The columns `start:stop` of each of a row's `heads`."""
        return self._unnamed(Operation(kind="slice", start=start, width=stop - start, heads=heads))

    def split(self, *widths: int, heads: int = 1) -> list["Tensor"]:
        """Cut each of a row's `heads` into parts of these widths."""
        edges = pairwise(accumulate(widths, initial=0))
        return [self.slice(start, stop, heads=heads) for start, stop in edges]

    def layer_slice(self, width: int) -> "Tensor":
        """Cut a row into runs of `width`, and take the one with this layer's number."""
        return self._unnamed(Operation(kind="layer_slice", width=width))

    def repeat(self, times: int) -> "Tensor":
        """Lay copies of a row side by side."""
        return self._unnamed(Operation(kind="repeat", times=times))

    def embedding(self, name: str, width: int) -> "Tensor":
        """The rows of another table, for the same tokens."""
        return self.apply(name, Operation(kind="embedding", width=width))

    def convolution(self, name: str, taps: int, *, bias: bool = False) -> "Tensor":
        """Causal and depthwise."""
        return self.apply(name, Operation(kind="convolution", taps=taps, bias=bias))

    def recurrence(self, name: str, *others: "Tensor", heads: int, key_heads: int) -> "Tensor":
        """Of these queries, then keys, values, step sizes and, for the delta rule, strengths."""
        op = Operation(kind="recurrence", heads=heads, key_heads=key_heads)
        return self.apply(name, op, *others)

    def join(self, *others: "Tensor", heads: int = 1) -> "Tensor":
        """Lay this and `others` side by side, head by head."""
        return self._unnamed(Operation(kind="join", heads=heads), *others)

    def rope(
        self,
        head_dim: int,
        *,
        rotary_dim: int | None = None,
        interleaved: bool = False,
        base: float | None = None,
        scaling: RopeScaling | None = None,
        factors: RopeFactors | None = None,
        axes: Sequence[Axis] = (),
    ) -> "Tensor":
        """Rotary positions: as the part's `positions` say, unless it has a `base` of its own."""
        op = Operation(
            kind="rope",
            head_dim=head_dim,
            rotary_dim=rotary_dim,
            interleaved=interleaved,
            base=base,
            scaling=scaling,
            factors=factors,
        )
        if axes:
            op["axes"] = list(axes)
        return self.apply(f"{self.name.split('.')[0]}.rope_{len(self._nodes)}", op)

    def attention(
        self,
        name: str,
        keys: "Tensor",
        values: "Tensor",
        *,
        heads: int,
        kv_heads: int | None = None,
        window: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        relative_bias: bool = False,
        softcap: float | None = None,
        sinks: bool = False,
    ) -> "Tensor":
        """Of these queries, without projections. `kv_heads` is `heads` unless set."""
        op = Operation(
            kind="attention",
            heads=heads,
            kv_heads=heads if kv_heads is None else kv_heads,
            window=window,
            scale=scale,
            dropout=dropout,
            relative_bias=relative_bias,
            softcap=softcap,
            sinks=sinks,
        )
        return self.apply(name, op, keys, values)

    def mlp(self, name: str, width: int, **mlp: Unpack[Mlp]) -> "Tensor":
        """The projections `NAME.gate`, `NAME.up` and `NAME.down`, or routed experts."""
        if mlp.get("experts") is not None:
            return self.apply(name, Operation(kind="experts", mlp=mlp))
        bias = mlp.get("bias", False)

        def widen(part: str) -> Tensor:
            return self.linear(f"{name}.{part}", mlp["ffn"], bias=bias)

        if mlp["kind"] == "gated":
            inner = widen("gate").activation(mlp["activation"]) * widen("up")
        else:
            inner = widen("up").activation(mlp["activation"])
        if probability := mlp.get("dropout"):
            inner = inner.dropout(f"{name}.inner_dropout", probability)
        return inner.linear(f"{name}.down", width, bias=bias, residual=True)

    def experts(self, name: str, logits: "Tensor", **mlp: Unpack[Mlp]) -> "Tensor":
        """Routed experts, chosen by these `logits`."""
        return self.apply(name, Operation(kind="experts", mlp=mlp), logits)

    def merge(self) -> "Tensor":
        """In a connector: lay the rows of each square side by side."""
        return self._unnamed(Operation(kind="merge"))

    def mean(self) -> "Tensor":
        """In a connector: the mean of the rows of each square."""
        return self._unnamed(Operation(kind="mean"))

    def mark_padding(self, name: str) -> "Tensor":
        """In a connector: add learned rows to the patches that hold padding."""
        return self.apply(name, Operation(kind="mark_padding"))

    def __add__(self, other: "Tensor") -> "Tensor":
        return self._unnamed(Operation(kind="add"), other)

    def __mul__(self, other: "Tensor | float") -> "Tensor":
        if isinstance(other, int | float):
            return self.scale(other)
        return self._unnamed(Operation(kind="multiply"), other)

    __rmul__ = __mul__

    def _unnamed(self, op: Operation, *others: "Tensor") -> "Tensor":
        return self.apply(f"{op['kind']}_{len(self._nodes)}", op, *others)

    def _require_same_list(self, *others: object) -> None:
        for other in others:
            if not isinstance(other, Tensor):
                raise TypeError(f"expected a Tensor, not {type(other).__name__}")
            # Its name could mean another value here.
            if other._nodes is not self._nodes:
                raise ValueError(f"`{other.name}` is of another list: `publish` it, and `read` it")
