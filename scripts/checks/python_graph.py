"""Check that the layers which the Python SDK's builder writes train, and are the ones meant.

The SDK runs natively, and its nodes are put into a plan of `gpt`.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "python"))

import harness
from harness import Recipec, Report
from recipec.graph import Tensor, nodes
from recipec.schema import Blocks, Graph, Mlp, Norm

WIDTH, HEADS, KV_HEADS, HEAD_DIM, FFN, DROPOUT = 32, 4, 2, 8, 48, 0.1
STEPS = 8
SETTINGS = {
    "style": "llama",
    "layers": 2,
    "width": WIDTH,
    "heads": HEADS,
    "kv_heads": KV_HEADS,
    "ffn": FFN,
    "dropout": DROPOUT,
    "seq_len": 16,
    "train.steps": STEPS,
    "train.global_batch": 4,
    "optimizer.lr": 0.01,
    "eval.max_samples": 4,
}
NORM = Norm(kind="rms", eps=1e-5)
MLP = Mlp(kind="gated", ffn=FFN, activation="silu")


def llama(x: Tensor) -> Tensor:
    """With the names of the short form's nodes, on which its random numbers depend."""
    normed = x.norm("attention_norm", **NORM)
    q = normed.linear("attention.query", HEADS * HEAD_DIM).rope(HEAD_DIM)
    k = normed.linear("attention.key", KV_HEADS * HEAD_DIM).rope(HEAD_DIM)
    v = normed.linear("attention.value", KV_HEADS * HEAD_DIM)
    mixed = q.attention("attention", k, v, heads=HEADS, kv_heads=KV_HEADS, dropout=DROPOUT)
    branch = mixed.linear("attention.output", WIDTH, residual=True)
    x = x + branch.dropout("attention.dropout", DROPOUT)
    branch = x.norm("mlp_norm", **NORM).mlp("mlp", WIDTH, **MLP)
    return x + branch.dropout("mlp.dropout", DROPOUT)


def roundabout(x: Tensor) -> Tensor:
    """Llama's layer, after steps that undo each other without rounding."""
    left, right = x.slice(0, 3, heads=HEADS), x.slice(3, HEAD_DIM, heads=HEADS)
    x = 4 * left.join(right, heads=HEADS).scale(0.5) * 0.5
    return llama(x.named("same"))


def publisher(x: Tensor) -> Tensor:
    normed = x.norm("norm", "layer", eps=1e-5, bias=True)
    branch = normed.mlp("mlp", WIDTH, kind="plain", ffn=FFN, activation="relu2", dropout=DROPOUT)
    result = x + branch * normed.linear("gate", WIDTH).activation("sigmoid")
    # These come last, and are not the result.
    normed.linear("key", WIDTH, bias=True).rope(HEAD_DIM, base=100).named("keys").publish()
    normed.linear("values", WIDTH).publish()
    return result


def reader(x: Tensor) -> Tensor:
    normed = x.norm("norm", **NORM, scale="one_plus_weight")
    q = normed.linear("query", WIDTH).norm("unit_queries", **NORM, scale="none", group=HEAD_DIM)
    q = q.weight("query_norm", [HEADS, HEAD_DIM]).rope(HEAD_DIM, rotary_dim=4, interleaved=True)
    keys, values = x.read("keys"), x.read("values")
    mixed = q.attention("attention", keys, values, heads=HEADS, window=8, scale=0.5)
    routed = MLP | {"experts": {"count": 4, "top_k": 2}}
    return x + mixed.linear("output", WIDTH, residual=True) + normed.mlp("mlp", WIDTH, **routed)


def train(recipec: Recipec, *layers: Callable[[Tensor], Tensor]) -> list[dict[str, Any]]:
    """With no layers, the plan keeps its short form."""
    plan = json.loads((recipec.folder / "plan.json").read_text())
    kinds = {layer.__name__: nodes(layer) for layer in layers}
    if kinds:
        after = nodes(lambda x: x.norm("final_norm", **NORM))
        graph = Graph(kinds=kinds, order=list(kinds), after=after)
        plan["model"]["decoder"]["blocks"] = Blocks(layers=2, width=WIDTH, graph=graph)
    # Its rules name the short form's parameters.
    plan["model"]["export"] = None
    name = "-".join(kinds) or "short"
    (recipec.folder / f"{name}.json").write_text(json.dumps(plan))
    return recipec.train(name, f"{name}.json")


def same_as_short_form(report: Report, recipec: Recipec) -> None:
    expected = [step["loss"] for step in train(recipec)]
    for layer in (llama, roundabout):
        losses = [step["loss"] for step in train(recipec, layer)]
        report.check(
            len(losses) == STEPS and losses == expected,
            f"{layer.__name__}: the last loss is {losses[-1]}, and the short form's {expected[-1]}",
        )


def other_methods(report: Report, recipec: Recipec) -> None:
    steps = train(recipec, publisher, reader)
    first, last = steps[0]["loss"], steps[-1]["val_loss"]
    report.check(last < 0.9 * first, f"other methods: the loss goes from {first:.3f} to {last:.3f}")
    report.check("expert_load" in steps[-1], "other methods: tokens are routed to experts")


def main() -> None:
    args = harness.parser(__doc__, data=False).parse_args()
    report = Report()
    with report.case("python graph", args.recipec) as recipec:
        recipec("build", "gpt", *harness.choices({}, SETTINGS), "--out", "plan.json")
        same_as_short_form(report, recipec)
        other_methods(report, recipec)
    report.finish()


if __name__ == "__main__":
    main()
