"""The built-in `finetune` with two changes: LoRA by default, and answers that end with a signature.

recipec new signed --lang python
cp python_finetune.py signed/app.py && signed/build.sh
recipec run signed/signed.wasm --input model=my-model/ --input data=chats.jsonl
"""

import json
from dataclasses import dataclass

from recipec import Draft, RecipeContext, parameter, recipe
from recipec.schema import Json


@dataclass
class Parameters:
    signature: str = parameter("- Support", "What ends each answer.")


def signed(record: Json, signature: str) -> str:
    for message in record["messages"]:
        if message["role"] == "assistant":
            message["content"] += f" {signature}"
    return json.dumps(record) + "\n"


@recipe(name="signed", summary="Fine-tune on signed answers", extends="finetune")
def build(context: RecipeContext, parameters: Parameters) -> Draft:
    draft = context.base(lora_rank=8)
    draft["optimizer"]["lr"] = 5e-4
    records = (record for source in context.input("data") for record in context.records(source))
    text = "".join(signed(record, parameters.signature) for record in records)
    draft["derived"] = {"data": [{"name": "signed.jsonl", "text": text}]}
    return draft
