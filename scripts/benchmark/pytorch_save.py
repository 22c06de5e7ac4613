"""Save a model of random weights. The arguments are its config, as JSON, and a folder."""

import json
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

if __name__ == "__main__":
    torch.manual_seed(0)
    config = AutoConfig.for_model(**json.loads(sys.argv[1]))
    AutoModelForCausalLM.from_config(config).save_pretrained(sys.argv[2])
