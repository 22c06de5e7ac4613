"""An export, as a user serves it: through the `Auto` classes of transformers and peft."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft  # type: ignore[import-not-found]
import torch
import transformers
from PIL import Image, ImageOps

from export_cases import Record, conversations

PEFT_CLASSES = {
    "CAUSAL_LM": peft.AutoPeftModelForCausalLM,
    "SEQ_2_SEQ_LM": peft.AutoPeftModelForSeq2SeqLM,
    None: peft.AutoPeftModel,
}


@dataclass(frozen=True)
class Served:
    model: Any
    # A table's model has neither, and only a model that sees has a processor.
    tokenizer: Any
    processor: Any
    generation: transformers.GenerationConfig
    loading_faults: dict[str, object]

    @staticmethod
    def load(folder: Path) -> "Served":
        processor = tokenizer = None
        if (folder / "preprocessor_config.json").exists():
            processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
            tokenizer = processor.tokenizer
        elif not (folder / "columns.json").exists():
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

        if (adapter := folder / "adapter_config.json").exists():
            auto = PEFT_CLASSES[json.loads(adapter.read_text())["task_type"]]
            # `adapters.py` looks at an adapter's keys.
            model, loading = auto.from_pretrained(folder, dtype=torch.float32), {}
        else:
            auto = transformers.AutoModelForCausalLM
            if processor:
                auto = transformers.AutoModelForImageTextToText
            elif transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder:
                auto = transformers.AutoModelForSeq2SeqLM
            model, loading = auto.from_pretrained(folder, output_loading_info=True)
        generation = transformers.GenerationConfig.from_pretrained(folder)
        faults = {kind: keys for kind, keys in loading.items() if keys}
        return Served(model, tokenizer, processor, generation, faults)

    def prompt(self, record: Record, turn: int, images: Path, *, typed: bool) -> dict[str, Any]:
        """The inputs before a turn. Text is given as a string, or as `typed` parts."""
        names, messages = iter(record.get("images", [])), []
        for message in record["messages"][:turn]:
            parts: list[Any] = conversations.parts(message["content"])
            pictures = [part for part in parts if part["type"] == "image"]
            for part in pictures:
                part["image"] = ImageOps.exif_transpose(Image.open(images / next(names)))
            messages.append({**message, "content": parts} if typed or pictures else message)
        inputs = (self.processor or self.tokenizer).apply_chat_template(
            messages,
            tools=record.get("tools"),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        return dict(inputs)

    def greedy(self, inputs: dict[str, Any], limit: int) -> tuple[str, int, str]:
        """The text, its tokens and its ending, as `recipec generate --json` has them."""
        translates = self.model.config.is_encoder_decoder
        start = 1 if translates else inputs["input_ids"].shape[1]
        options = {"do_sample": False, "max_new_tokens": limit, "use_cache": not translates}
        config = transformers.GenerationConfig(**self.generation.to_diff_dict() | options)
        ids = self.model.generate(**inputs, generation_config=config)[0].tolist()
        has_ended = ids[-1] in self.generation.eos_token_id
        ids = ids[: len(ids) - has_ended]
        # Decoded after the prompt, because some decoders drop the space that starts a text.
        text = self.tokenizer.decode(ids)[len(self.tokenizer.decode(ids[:start])) :]
        return text, len(ids) - start, "end_token" if has_ended else "length"
