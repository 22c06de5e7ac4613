"""Continue a prompt greedily with transformers, and print a timed line for each length."""

import argparse
import json
import time

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

WARM_UP_TOKENS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--lengths", type=json.loads, required=True, help="a JSON list")
    parser.add_argument("--threads", type=int, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    # AutoTokenizer would drop the Digits step of SmolLM2's tokenizer.json.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, attn_implementation="sdpa"
    )
    prompt = tokenizer(args.prompt, return_tensors="pt")

    def continuation(length: int) -> torch.Tensor:
        with torch.inference_mode():
            ids = model.generate(**prompt, do_sample=False, max_new_tokens=length)
        return ids[0, prompt["input_ids"].shape[1] :]

    continuation(WARM_UP_TOKENS)
    for length in args.lengths:
        start = time.perf_counter()
        ids = continuation(length)
        seconds = time.perf_counter() - start
        print(json.dumps({"tokens": len(ids), "seconds": seconds, "text": tokenizer.decode(ids)}))


if __name__ == "__main__":
    main()
