"""A tiny random language model with a token for each character. Importing it keeps the hub out of reach."""

import os
import string

import torch
from huggingface_hub import constants
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

# TRL reports each trainer to the hub. The constants are for this process, and the variables for its children.
constants.HF_HUB_OFFLINE = constants.HF_HUB_DISABLE_TELEMETRY = True
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}

PAD, EOS, END_OF_TURN = 0, 1, 2
TOKENS = ["<pad>", "<eos>", "<end>", "<unk>", *string.digits, *string.ascii_lowercase, *" +?"]
TEMPLATE = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"


def save(folder):
    characters = Tokenizer(models.BPE({token: i for i, token in enumerate(TOKENS)}, [], unk_token="<unk>"))
    characters.decoder = decoders.Fuse()
    characters.add_special_tokens(TOKENS[:4])
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, chat_template=TEMPLATE, **special)
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(TOKENS),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
        tie_word_embeddings=True,
        pad_token_id=PAD,
        eos_token_id=EOS,
        bos_token_id=None,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def load(folder, **changes):
    return AutoModelForCausalLM.from_pretrained(folder, **changes)
