"""Save a model of random weights. The arguments are its config, as JSON, and a folder.

A third, a repository with a tokenizer, makes it a Qwen-VL with a processor.
"""

import json
import sys

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

PICTURE = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    f"{{{{ '{''.join(PICTURE)}' if part.type == 'image' else part.text }}}}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_processor(repository: str, folder: str) -> int:
    """Return the id of a picture's tokens."""
    # AutoTokenizer would drop the Digits step of SmolLM2's tokenizer.json.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(repository)
    tokenizer.add_tokens([*PICTURE, "<|video_pad|>"], special_tokens=True)
    tokenizer.chat_template = CHATML
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(),
        chat_template=CHATML,
    ).save_pretrained(folder)
    return int(tokenizer.convert_tokens_to_ids(PICTURE[1]))


def save(settings: str, folder: str, tokenizer: str | None = None) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**json.loads(settings))
    if tokenizer:
        config.image_token_id = save_processor(tokenizer, folder)
    auto = AutoModelForImageTextToText if tokenizer else AutoModelForCausalLM
    auto.from_config(config).save_pretrained(folder)


if __name__ == "__main__":
    save(*sys.argv[1:])
