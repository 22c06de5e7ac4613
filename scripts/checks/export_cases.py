"""What `exports.py` trains: every exportable recipe and template, on tiny models."""

import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "fixtures"))

from harness import FAMILIES
from tiny import conversations as conversations

Record = dict[str, Any]

TURNS = (
    "{% for m in messages %}{{ '[' + m.role + ']' + m.content }}"
    "{% for call in m.tool_calls or [] %}{{ 'CALL ' + call.function.name }}{% endfor %}"
    "{{ '<|end|>' }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
TOOLS = "{% for tool in tools or [] %}{{ 'TOOL ' + tool.function.name + eos_token }}{% endfor %}"
EITHER_FORM = "{{ bos_token }}" + TURNS.replace(
    "m.content", "(m.content if m.content is string else m.content | map(attribute='text') | join)"
)
# Like LLaVA-1.5's, it takes only parts and ends no answer.
ENDLESS = (
    "{% for m in messages %}{{ m.role | upper }}: {% for part in m.content %}"
    "{{ '<image>\n' if part.type == 'image' else part.text }}{% endfor %} {% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
GENERATION = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}


def say(role: str, content: str, **more: object) -> Record:
    return {"role": role, "content": content, **more}


PLAIN: list[Record] = [
    {"messages": each.messages(), "images": each.images} for each in conversations.ALL
]
SYSTEM: Record = {
    "messages": [say("system", "Be short."), say("user", "Is it?"), say("assistant", "Yes.")]
}
TWO_ANSWERS: Record = {
    "messages": [*PLAIN[2]["messages"], say("user", "No?"), say("assistant", "No.")]
}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"at": "sea"}}}
WITH_TOOLS: Record = {
    "tools": [{"type": "function", "function": {"name": "tide", "description": ""}}],
    "messages": [
        say("user", "Is the sea in?"),
        say("assistant", "", tool_calls=[CALL]),
        say("tool", "at dawn"),
        say("assistant", "At dawn."),
    ],
}
CHATS = [PLAIN[2], SYSTEM, TWO_ANSWERS]


@dataclass(frozen=True)
class Case:
    recipe: str
    # A function writes the model into the folder that it is given.
    inputs: dict[str, Path | Callable[[Path], None]] = field(default_factory=dict)
    settings: dict[str, object] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)


def small_llama(folder: Path, tokenizer: Any) -> None:
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=32,
        num_attention_heads=2,
        num_hidden_layers=1,
        initializer_range=0.3,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = transformers.LlamaForCausalLM(config)
    # Stray bytes decode otherwise in a stream than all at once.
    raw = [id for token, id in tokenizer.get_vocab().items() if token.startswith("<0x")]
    model.lm_head.weight.data[raw] = 0
    model.generation_config.update(eos_token_id=[tokenizer.eos_token_id, 0], **GENERATION)
    model.save_pretrained(folder)


def chat_model(template: str | dict[str, str]) -> Callable[[Path], None]:
    """Its tokenizer adds a leading token, and its answers end with another token than texts do."""

    def write(folder: Path) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            FAMILIES / "llama", padding_side="left", model_max_length=512
        )
        tokenizer.add_tokens(["[", "]"])
        tokenizer.add_tokens(["<|end|>"], special_tokens=True)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)
        small_llama(folder, tokenizer)

    return write


def with_sentencepiece(folder: Path) -> None:
    folder.mkdir()
    shutil.copy(FAMILIES.parent / "sentencepiece" / "bpe.model", folder / "tokenizer.model")
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    config |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    small_llama(folder, transformers.AutoTokenizer.from_pretrained(folder))


def endless_llava(folder: Path) -> None:
    shutil.copytree(FAMILIES / "llava-clip", folder)
    (folder / "chat_template.jinja").write_text(ENDLESS)


def cases() -> dict[str, Case]:
    found = {}
    for family in ("gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma3"):
        found[family] = Case("gpt", {"model": FAMILIES / family}, {"seq_len": 32})
    found["sentencepiece"] = Case("gpt", {"model": with_sentencepiece}, {"seq_len": 32})
    for style in ("gpt2", "llama"):
        found[f"fresh-{style}"] = Case("gpt", {}, {"size": "tiny", "style": style, "seq_len": 48})
    found["mixtral"] = Case("mixtral", {"model": FAMILIES / "mixtral"}, {"seq_len": 32})
    found["fresh-mixtral"] = Case("mixtral", {}, {"size": "tiny", "seq_len": 48})
    found["tabular"] = Case("tabular", {}, {"size": "tiny"})
    for family in ("t5", "t5-gated"):
        found[family] = Case("translate", {"model": FAMILIES / family})
    found["fresh-t5"] = Case("translate", {}, {"size": "tiny", "style": "t5"})

    own: dict[str, str | dict[str, str]] = {
        "strings": TOOLS + TURNS,
        "either-form": EITHER_FORM.replace("{% for m", TOOLS + "{% for m"),
        "tool-use": {"default": TURNS, "tool_use": TOOLS + TURNS},
    }
    for name, source in own.items():
        model = chat_model(source)
        found[f"chat-{name}"] = Case("finetune", {"model": model}, {}, [*CHATS, WITH_TOOLS])
    for template in ("v1", "molmo"):
        found[f"chat-{template}"] = Case(
            "finetune", {"model": chat_model(TURNS)}, {"template": template}, CHATS
        )
    found["fresh-chat"] = Case("finetune", {}, {"size": "tiny"}, CHATS)

    seen = [*PLAIN, SYSTEM]
    for family in ("llava-clip", "llava-siglip", "idefics3"):
        found[family] = Case("llava", {"model": FAMILIES / family}, {}, seen)
    found["llava-endless"] = Case("llava", {"model": endless_llava}, {}, seen)
    for template in ("plain", "v1", "molmo"):
        # `plain` takes one question about a picture, and one answer.
        records = PLAIN[:1] * 3 if template == "plain" else seen
        whole = Case("llava", {"model": FAMILIES / "llava-clip"}, {"template": template}, records)
        found[f"llava-{template}"] = whole
    # The qwen2 fixture has no chat template, and the Qwen2 inside llava-siglip has one.
    for template, language in (("model", "llava-siglip"), ("v1", "qwen2")):
        found[f"clip-qwen2-{template}"] = Case(
            "llava",
            {"vision": FAMILIES / "clip", "language": FAMILIES / language},
            {"template": template, "stage": 2},
            seen,
        )
    for language in ("qwen3", "gemma3"):
        parts: dict[str, Path | Callable[[Path], None]] = {
            "vision": FAMILIES / "clip",
            "language": FAMILIES / language,
        }
        found[f"clip-{language}"] = Case("llava", parts, {"template": "v1", "stage": 2}, seen)
    found["fresh-llava"] = Case("llava", {}, {}, seen)
    return found
