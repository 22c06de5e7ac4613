"""Each work's model, as transformers and peft build it."""

from pathlib import Path

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from inputs import MODEL
from workloads import Captioning, Family, Fresh, Mixtral, Pretrained, Seeing, Translation, Work

# Under torch.compile, `sdpa` gets a mask tensor, which rules out flash attention. The same
# function under another name gets none, and passes `is_causal`, as it does eagerly.
UNMASKED_SDPA = "unmasked"
transformers.AttentionInterface.register(UNMASKED_SDPA, sdpa_attention_forward)


def build_model(work: Work, folder: Path) -> torch.nn.Module:
    match work:
        case Mixtral():
            return mixtral(work)
        case Fresh():
            return gpt2(work)
        case Family():
            # These need their masks, for windows.
            return transformers.AutoModelForCausalLM.from_pretrained(
                folder / MODEL, dtype=torch.float32
            )
        case Pretrained():
            model = language_model(work.model, work.quantize)
            return with_lora(model, work.lora_rank) if work.lora_rank else model
        case Captioning():
            return llava(work)
        case Seeing():
            model = transformers.AutoModelForImageTextToText.from_pretrained(
                folder / MODEL, dtype=torch.float32
            )
            for name, parameter in model.model.visual.named_parameters():
                parameter.requires_grad_("merger" in name)
            return model
        case Translation():
            return transformers.T5ForConditionalGeneration.from_pretrained(
                work.model, dtype=torch.float32, dropout_rate=0.0, attn_implementation="sdpa"
            )
    raise TypeError(work)


def gpt2(work: Fresh) -> torch.nn.Module:
    config = transformers.GPT2Config(
        vocab_size=work.vocabulary,
        n_layer=work.layers,
        n_embd=work.width,
        n_head=work.heads,
        n_inner=work.ffn,
        n_positions=work.seq_len,
        # The same function as the default `gelu_new`, but one kernel instead of a chain of them.
        activation_function="gelu_pytorch_tanh",
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        resid_pdrop=0.0,
        bos_token_id=None,
        eos_token_id=None,
        attn_implementation=UNMASKED_SDPA,
    )
    return transformers.GPT2LMHeadModel(config)


def mixtral(work: Mixtral) -> torch.nn.Module:
    config = transformers.MixtralConfig(
        vocab_size=work.vocabulary,
        num_hidden_layers=work.layers,
        hidden_size=work.width,
        num_attention_heads=work.heads,
        num_key_value_heads=work.heads,
        intermediate_size=work.ffn,
        num_local_experts=work.experts,
        num_experts_per_tok=work.top_k,
        router_aux_loss_coef=work.balance,
        output_router_logits=True,
        # One product for each expert, on its own tokens, in shapes that compile.
        experts_implementation="grouped_mm",
        attn_implementation=UNMASKED_SDPA,
    )
    return transformers.MixtralForCausalLM(config)


def language_model(repository: str, quantize: str = "none") -> torch.nn.Module:
    options = {}
    if quantize != "none":
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=quantize, bnb_4bit_use_double_quant=True
        )
        options = {"quantization_config": config, "device_map": "cpu"}
    return transformers.AutoModelForCausalLM.from_pretrained(
        repository, dtype=torch.float32, attn_implementation=UNMASKED_SDPA, **options
    )


def with_lora(model: torch.nn.Module, rank: int) -> torch.nn.Module:
    # Here, so that the other works neither need peft nor pay for its memory.
    import peft  # type: ignore[import-not-found]

    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    return peft.get_peft_model(model, config)


class Llava(torch.nn.Module):  # type: ignore[misc]
    """Unlike transformers' class, it runs no part of the tower whose output is not used."""

    def __init__(self, tower: torch.nn.Module, language: torch.nn.Module) -> None:
        super().__init__()
        self.tower, self.language = tower.requires_grad_(False), language
        width = language.config.hidden_size
        self.connector = torch.nn.Sequential(
            torch.nn.Linear(tower.config.hidden_size, width),
            torch.nn.GELU(),
            torch.nn.Linear(width, width),
        )
        self.image_token = language.config.vocab_size
        language.resize_token_embeddings(self.image_token + 1, mean_resizing=False)

    def forward(
        self, input_ids: torch.Tensor, pixel_values: torch.Tensor, **options: object
    ) -> object:
        features = self.connector(self.tower(pixel_values).last_hidden_state)
        text = self.language.get_input_embeddings()(input_ids)
        is_image = (input_ids == self.image_token).unsqueeze(-1)
        embeddings = text.masked_scatter(is_image, features.to(text.dtype))
        return self.language(inputs_embeds=embeddings, **options)


def llava(work: Captioning) -> torch.nn.Module:
    # LLaVA reads the patches before the last block.
    config = transformers.SiglipVisionConfig.from_pretrained(work.vision)
    config.num_hidden_layers -= 1
    config.vision_use_head = False
    tower = transformers.SiglipVisionModel.from_pretrained(
        work.vision, config=config, dtype=torch.float32, attn_implementation="sdpa"
    )
    tower.post_layernorm = torch.nn.Identity()
    return Llava(tower, language_model(work.language))
