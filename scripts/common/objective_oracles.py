"""What TRL and PyTorch make of a few training steps, for each objective and for Muon."""

import copy
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from unittest import mock

import datasets
import torch
from transformers import PreTrainedModel

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"

from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer  # noqa: E402
from trl.experimental.cpo import CPOConfig, CPOTrainer  # noqa: E402
from trl.experimental.orpo import ORPOConfig, ORPOTrainer  # noqa: E402

Record = dict[str, Any]
# The loss of a step, by its number from 0.
Loss = Callable[[int], torch.Tensor]

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)
TRAINERS: dict[str, tuple[Any, Any, Record]] = {
    "dpo": (DPOTrainer, DPOConfig, {"loss_type": "sigmoid"}),
    "ipo": (DPOTrainer, DPOConfig, {"loss_type": "ipo"}),
    "orpo": (ORPOTrainer, ORPOConfig, {}),
    "simpo": (CPOTrainer, CPOConfig, {"loss_type": "simpo", "cpo_alpha": 0.0}),
    "kto": (KTOTrainer, KTOConfig, {}),
}
EXCHANGES = [
    ("Is this one wide?", "Yes, it is wide.", "No."),
    ("Name the third month.", "March is the third.", "May is the third, or the other one."),
    ("What is in the picture?", "the sea at dawn.", "the sea at dusk."),
    ("And the other one?", "It is tall,\nand thin.", "the picture"),
    ("Why?", "So.", "It is what it is."),
]


def without_last_line_end(template: str) -> str:
    """TRL scores whatever a template writes after an answer's end, which no model is to write."""
    last = "{{ text if add_generation_prompt else text | trim }}"
    return "{% set text %}" + template + "{% endset %}" + last


def said(role: str, text: str) -> list[Record]:
    return [{"role": role, "content": text}]


def pairs(exchanges: Sequence[Sequence[str]] = EXCHANGES) -> list[Record]:
    return [
        {
            "prompt": said("user", question),
            "chosen": said("assistant", chosen),
            "rejected": said("assistant", rejected),
        }
        for question, chosen, rejected in exchanges
    ]


def labelled(records: Sequence[Record]) -> list[Record]:
    """Good and bad answers in turn."""
    return [
        {
            "prompt": it["prompt"],
            "completion": it[("chosen", "rejected")[n % 2]],
            "label": n % 2 < 1,
        }
        for n, it in enumerate(records)
    ]


class Preferences:
    """TRL's trainer for `model`, whose reference is that model as it is now."""

    def __init__(
        self, loss: str, model: PreTrainedModel, tokenizer: Any, settings: Mapping[str, object]
    ) -> None:
        trainer, config, own = TRAINERS[loss]
        self.model, self.tokenizer, self.kind = model, tokenizer, trainer
        has_reference = trainer in (DPOTrainer, KTOTrainer)
        self.reference = {"ref_model": copy.deepcopy(model)} if has_reference else {}
        usual = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
        self.config = partial(config, **usual, **own, **settings)
        self.metrics: dict[str, float] = {}

    def loss(self, records: Sequence[Record]) -> torch.Tensor:
        """Of one batch, in this order: TRL shuffles only what it is given to train on."""
        datasets.disable_progress_bars()
        batch = datasets.Dataset.from_list(list(records))
        with tempfile.TemporaryDirectory() as folder:
            sizes = {"per_device_train_batch_size": max(2, len(records)), "max_length": 2048}
            trainer = self.kind(
                model=self.model,
                **self.reference,
                args=self.config(output_dir=folder, remove_unused_columns=False, **sizes),
                train_dataset=batch,
                eval_dataset=batch,
                processing_class=self.tokenizer,
            )
        self.model.train()
        loss = trainer.compute_loss(self.model, trainer.data_collator(list(trainer.eval_dataset)))
        logged = getattr(trainer, "_metrics", None) or trainer._stored_metrics
        self.metrics = {name: float(values[-1]) for name, values in logged["train"].items()}
        return loss


def distillation_loss(
    student: PreTrainedModel,
    teacher: PreTrainedModel,
    windows: torch.Tensor,
    weight: float,
    temperature: float,
) -> torch.Tensor:
    ours = student(input_ids=windows[:, :-1]).logits.flatten(0, 1)
    with torch.no_grad():
        theirs = teacher(input_ids=windows[:, :-1]).logits.flatten(0, 1)[:, : ours.shape[1]]
    plain = torch.nn.functional.cross_entropy(ours, windows[:, 1:].flatten())
    target = (theirs / temperature).softmax(1)
    target = torch.nn.functional.pad(target, (0, ours.shape[1] - theirs.shape[1]))
    softened = (ours / temperature).log_softmax(1)
    divergence = torch.nn.functional.kl_div(softened, target, reduction="batchmean")
    return (1 - weight) * plain + weight * temperature**2 * divergence


def train(
    model: PreTrainedModel, loss: Loss, steps: int, settings: Mapping[str, Any]
) -> dict[str, list[float]]:
    """At a constant rate, with recipec's `optimizer.` settings. Returns the losses and norms."""
    lr, decay = settings["optimizer.lr"], settings["optimizer.weight_decay"]
    has_muon = settings.get("optimizer.kind") == "muon"
    named = [pair for pair in model.named_parameters() if pair[1].requires_grad]
    matrices = [it for name, it in named if has_muon and ".layers." in name and it.ndim == 2]
    groups = [
        {"params": [it], "weight_decay": decay * (it.ndim > 1)}
        for _, it in named
        if all(it is not matrix for matrix in matrices)
    ]
    optimizers = [torch.optim.AdamW(groups, lr, (0.9, 0.95), settings["optimizer.eps"])]
    if matrices:
        optimizers.append(torch.optim.Muon(matrices, lr, decay, adjust_lr_fn="match_rms_adamw"))

    found: dict[str, list[float]] = {"loss": [], "grad_norm": []}
    for step in range(steps):
        value = loss(step)
        value.backward()
        found["loss"].append(value.item())
        found["grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        # Muon casts to this type for its iterations.
        with mock.patch.object(torch, "bfloat16", torch.float32):
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return found


def steady(steps: int, lr: float, eps: float, decay: float = 0.0) -> dict[str, Any]:
    """The settings that `train` follows."""
    return {
        "train.steps": steps,
        "optimizer.lr": lr,
        "optimizer.eps": eps,
        "optimizer.betas": "0.9,0.95",
        "optimizer.weight_decay": decay,
        "optimizer.schedule.kind": "constant",
        "optimizer.schedule.warmup_steps": 0,
        "optimizer.schedule.min_lr_ratio": "null",
        "data.split": 100,
    }
