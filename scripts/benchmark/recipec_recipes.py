"""Each work as a recipe of recipec's, with its inputs and settings."""

from pathlib import Path

import inputs
import runs
import workloads
from workloads import Captioning, Family, Fresh, Mixtral, Pretrained, Seeing, Translation, Work

Choices = dict[str, object]


def recipe_arguments(work: Work, folder: Path, precision: str) -> list[str]:
    """What follows `recipec build` or `recipec run`. `folder` holds the work's inputs."""
    recipe, bound, parameters = recipe_of(work, folder)
    settings = {
        **parameters,
        "dropout": 0,
        "data.split": 100,
        "train.steps": work.steps,
        "train.global_batch": work.batch,
        "train.micro_batch": work.batch,
        "train.precision": precision,
        "optimizer.lr": workloads.LEARNING_RATE,
        "optimizer.betas": list(workloads.BETAS),
        "optimizer.weight_decay": workloads.WEIGHT_DECAY,
        "optimizer.clip": workloads.CLIP,
        "optimizer.schedule.kind": "constant",
        "optimizer.schedule.warmup_steps": 0,
    }
    bindings = [word for name, source in bound.items() for word in ("--input", f"{name}={source}")]
    return [recipe, *bindings, *runs.flags(settings)]


def recipe_of(work: Work, folder: Path) -> tuple[str, Choices, Choices]:
    def fields(*names: str) -> Choices:
        return {name: getattr(work, name) for name in names}

    corpus = folder / inputs.CORPUS
    bound: Choices
    match work:
        case Fresh():
            bound = {"data": corpus, "tokenizer": folder / inputs.TOKENIZER}
            sizes = fields("layers", "width", "heads", "ffn", "seq_len")
            if isinstance(work, Mixtral):
                return "mixtral", bound, sizes | fields("experts", "top_k", "balance")
            return "gpt", bound, sizes
        case Family():
            return "gpt", {"model": folder / inputs.MODEL, "data": corpus}, fields("seq_len")
        case Pretrained():
            bound = {"model": f"hf:{work.model}", "data": corpus}
            return "gpt", bound, fields("seq_len", "lora_rank", "quantize")
        case Captioning():
            bound = {
                "vision": f"hf:{work.vision}",
                "language": f"hf:{work.language}",
                "data": folder / inputs.CONVERSATIONS,
                "images": folder / inputs.IMAGES,
            }
            return "llava", bound, fields("stage")
        case Seeing():
            bound = {
                "model": folder / inputs.MODEL,
                "data": folder / inputs.CONVERSATIONS,
                "images": folder / inputs.IMAGES,
            }
            return "llava", bound, {}
        case Translation():
            bound = {
                "model": f"hf:{work.model}",
                "source": folder / inputs.SOURCE,
                "target": folder / inputs.TARGET,
            }
            return "translate", bound, {**fields("prefix"), "bucket_batches": 1}
    raise TypeError(work)
