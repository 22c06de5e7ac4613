"""The `my-project` plugin."""

import string
from dataclasses import dataclass

from recipec import Description, PluginContext, parameter, plugin
from recipec.schema import AddedToken, SpecialTokens, Tokenizer, pipeline

UNKNOWN, END = "<unk>", "<|endoftext|>"


@dataclass
class Options:
    alphabet: str = parameter(string.printable, "The characters that have ids of their own.")


@plugin(name="my-project", summary="A tokenizer with one id for each character")
def describe(context: PluginContext, options: Options) -> Description:
    tokens = [*sorted(set(options.alphabet)), UNKNOWN, END]
    ids = {token: index for index, token in enumerate(tokens)}
    codec = pipeline(
        pre_tokenizer={"type": "FixedLength", "length": 1},
        model={"type": "WordLevel", "vocab": ids, "unk_token": UNKNOWN},
        decoder={"type": "Fuse"},
    )
    added = [AddedToken(id=ids[token], content=token, special=True) for token in (UNKNOWN, END)]
    special = SpecialTokens(unk=ids[UNKNOWN], eos=ids[END])
    return Description(
        tokenizer=Tokenizer(vocab_size=len(ids), codec=codec, special=special, added_tokens=added)
    )
