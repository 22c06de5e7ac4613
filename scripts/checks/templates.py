"""Checks that each answer is trained after the prompt that transformers gives for it.

It tries each published chat template in the data folder with two kinds of tokenizer, on
conversations with tools and reasoning. Where transformers loses a part, recipec must refuse.
An export of the model must give those same prompts.
"""

import datetime
import json
import re
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
from transformers.utils import chat_template_utils

from harness import FAMILIES, UNSUPERVISED, Recipec, Refused, Report, choices, parser

Record = dict[str, Any]

TOKEN = re.compile(
    r"<[|｜][^<>'\" ]+>|<[^<>'\" ]+[|｜]>|</?(?:think|tool_call|s|sop)>|<\w+_of_\w+>"  # noqa: RUF001
)
ENDS = ["<|im_end|>", "<|return|>", "<turn|>", "<end_of_turn>", "<|endoftext|>"]
TOOL = {
    "type": "function",
    "function": {
        "name": "tide_table",
        "description": "Gives a port's <next> tides & their höhe",
        "parameters": {
            "type": "object",
            "properties": {
                "port": {"type": "string", "description": "Its name", "enum": ["Åby", "Kiel"]},
                "depth": {"type": "number", "description": "Metres", "default": 1e-07},
                "spring": {"type": "boolean", "description": "Only those", "default": False},
                "days": {"type": "array", "description": "Which", "items": {"type": "integer"}},
            },
            "required": ["port"],
        },
    },
}
ARGUMENTS = {"port": "Åby", "depth": 2.0, "spring": True, "days": [1, 2], "more": {"a": None}}


def say(role: str, content: str, **more: object) -> Record:
    return {"role": role, "content": content, **more}


def thinking(text: str) -> Record:
    return {"reasoning_content": text, "thinking": text}


def call(key: str, name: str = "tide_table") -> Record:
    return {"type": "function", "function": {"name": name, "arguments": ARGUMENTS}, "id": key}


ASKED = [say("user", "When is high tide?")]
CALLED = [say("assistant", "", tool_calls=[call("c1")])]
RESULT = [say("tool", "Twenty past noon", tool_call_id="c1")]
TOLD = [say("assistant", "Soon after midday.")]
AGAIN = [say("user", "And tomorrow?"), say("assistant", "An hour later.")]
RECORDS: dict[str, Record] = {
    "one answer": {"messages": ASKED + TOLD},
    "system, two answers": {"messages": [say("system", "Be a sailor."), *ASKED, *TOLD, *AGAIN]},
    "reasoning": {
        "messages": [
            *ASKED,
            say("assistant", "Soon.", **thinking("The moon is full.")),
            say("user", "Sure?"),
            say("assistant", "Quite.", **thinking("It was so before.")),
        ]
    },
    "tools": {"tools": [TOOL], "messages": ASKED + CALLED + RESULT + TOLD + AGAIN},
    "a call without tools": {"messages": ASKED + CALLED + RESULT + TOLD},
    "two calls, with reasoning": {
        "tools": [TOOL],
        "messages": [
            *ASKED,
            say("assistant", "", tool_calls=[call("c1"), call("c2", "moon")], **thinking("Ask.")),
            *RESULT,
            say("tool", "Waning", tool_call_id="c2"),
            *TOLD,
        ],
    },
    "thinking off": {"messages": ASKED + TOLD, "chat_template_kwargs": {"enable_thinking": False}},
}


def write_model(folder: Path, family: str, template: str) -> Any:
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(FAMILIES / family / "tokenizer.json")
    )
    # The fixtures' vocabularies are ASCII, and these tokens fill the gaps.
    tokenizer.add_tokens([*"Ååö年", "\n"])
    marks = sorted({*TOKEN.findall(template), "<s>", "<|endoftext|>"})
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.bos_token = "<s>"
    tokenizer.eos_token = next(end for end in ENDS if end in marks)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=8192, **sizes
    )
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return tokenizer


def render(tokenizer: Any, record: Record, count: int, *, prompt: bool) -> str:
    messages = json.loads(json.dumps(record["messages"][:count]))
    if "['text']" in tokenizer.chat_template and "is string" not in tokenizer.chat_template:
        for message in messages:
            message["content"] = [{"type": "text", "text": message["content"]}]
    if "+ tool['function']['arguments']" in tokenizer.chat_template:
        for function in (c["function"] for m in messages for c in m.get("tool_calls", [])):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    with mock.patch.object(chat_template_utils, "datetime") as clock:
        clock.now.return_value = datetime.datetime(2025, 1, 1)
        text: str = tokenizer.apply_chat_template(
            messages,
            tools=record.get("tools"),
            add_generation_prompt=prompt,
            tokenize=False,
            **record.get("chat_template_kwargs", {}),
        )
    return text


def words_of(message: Record) -> list[str]:
    calls = [call["function"]["name"] for call in message.get("tool_calls", [])]
    return [message["content"], message.get("thinking", ""), *calls]


def exchanges(tokenizer: Any, record: Record) -> list[tuple[str, str, Record]] | None:
    """Each answer's prompt, the text with it, and the answer; nothing if a part is lost."""
    found = []
    for index, message in enumerate(record["messages"]):
        if message["role"] != "assistant":
            continue
        try:
            prompt = render(tokenizer, record, index, prompt=True)
            whole = render(tokenizer, record, index + 1, prompt=False)
        except Exception:  # Templates raise whatever they like.
            return None
        asked = [other["content"] for other in record["messages"][:index]]
        asked += [tool["function"]["description"][:5] for tool in record.get("tools", [])]
        if any(text not in prompt for text in asked):
            return None
        if any(text not in whole for text in words_of(message)):
            return None
        found.append((prompt, whole, message))
    return found


def trained(recipec: Recipec, record: Record) -> list[tuple[list[int], list[int]]]:
    """The tokens before each supervised run, and that run."""
    data = recipec.write_records("data.jsonl", [RECORDS["one answer"] | {"id": 0}])
    held_out = recipec.write_records("held.jsonl", [record])
    inputs = {"model": "model", "data": data, "validation": held_out}
    runs = []
    for sample in recipec.samples("finetune", *choices(inputs, {"seq_len": 8000})):
        tokens, labels = sample["tokens"].tolist(), sample["labels"].tolist()
        marks = "".join("-" if label == UNSUPERVISED else "x" for label in labels)
        spans = [run.span() for run in re.finditer("x+", marks)]
        runs += [(tokens[: start + 1], labels[start:end]) for start, end in spans]
    return runs


def exported_tokenizer(recipec: Recipec, name: str) -> Any:
    data = recipec.write_records("data.jsonl", [RECORDS["one answer"]])
    settings = {"train.steps": 1, "data.split": 100}
    recipec.train(name, "finetune", *choices({"model": "model", "data": data}, settings))
    recipec("export", name, "--out", f"{name}-export")
    return transformers.AutoTokenizer.from_pretrained(recipec.folder / f"{name}-export")


def fault(recipec: Recipec, tokenizer: Any, exported: Any, record: Record) -> str | None:
    expected = exchanges(tokenizer, record)
    try:
        runs = trained(recipec, record)
    except Refused as error:
        is_due = expected is None and re.search("no place for|template refuses", str(error))
        return None if is_due else str(error)
    if expected is None or len(runs) != len(expected):
        return f"{len(runs)} answers are trained, and transformers has {expected}"

    def encode(text: str) -> list[int]:
        ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
        leading = tokenizer.encode("")
        return ids if ids[: len(leading)] == leading else leading + ids

    served = [prompt for prompt, _, _ in exchanges(exported, record) or []]
    if [exported.encode(it, add_special_tokens=False) for it in served] != [it for it, _ in runs]:
        return f"the export's prompts are {served}"
    for (before, run), (prompt, whole, message) in zip(runs, expected, strict=True):
        answer = tokenizer.decode(run)
        if before != encode(prompt):
            return f"the prompt is {tokenizer.decode(before)!r}, not {prompt!r}"
        if run[-1] not in tokenizer.added_tokens_decoder or any(
            text not in answer for text in words_of(message)
        ):
            return f"the answer is {answer!r}"
        # GLM's answers end with the next turn's first token.
        theirs, ours = encode(whole), before + run[:-1]
        if theirs[: len(before)] == before and theirs[: len(ours)] != ours:
            return f"the answer is {answer!r}, not {whole[len(prompt) :]!r}"
    return None


def main() -> None:
    arguments, report = parser(__doc__, data=True).parse_args(), Report()
    paths = sorted((arguments.data / "templates").glob("*.jinja"))
    report.check(bool(paths), f"{len(paths)} templates")
    for path in paths:
        with report.case(path.stem, arguments.recipec) as recipec:
            for family in ["qwen2", "llama"]:
                tokenizer = write_model(recipec.folder / "model", family, path.read_text())
                both = tokenizer, exported_tokenizer(recipec, family)
                faults = {name: fault(recipec, *both, it) for name, it in RECORDS.items()}
                refused = [name for name, it in RECORDS.items() if not exchanges(tokenizer, it)]
                wrong = [f"\n  {name}: {cause}" for name, cause in faults.items() if cause]
                line = f"{path.stem}, {family}'s tokenizer; refused: {'; '.join(refused) or 'none'}"
                report.check(not wrong, line + "".join(wrong))
    report.finish()


if __name__ == "__main__":
    main()
