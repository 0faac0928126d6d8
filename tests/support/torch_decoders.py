"""What transformers makes of the checkpoints of `support.families`."""

import copy

import torch
import transformers

from support.checkpoints import END
from support.families import PROMPT, REPLY_TOKENS, write_family


def write_and_load(folder, config):
    """Returns the shapes of the tensors too. Experts are stored in stacks, as transformers holds them."""
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    blank = transformers.AutoModelForCausalLM.from_config(settings)
    shapes = {name: list(tensor.shape) for name, tensor in blank.named_parameters()}
    write_family(folder, config, shapes)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval(), shapes


@torch.no_grad()
def logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def exact_logits(model, tokens):
    """In float64, so that a difference is not the sum of two roundings."""
    return logits(copy.deepcopy(model).double(), tokens)


def answers(model):
    """As `families.answers`. Each token comes from a pass over the whole text."""
    tokens, reply = list(PROMPT), []
    prompt = logits(model, tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()
    for _ in range(REPLY_TOKENS):
        chances = logits(model, tokens)[-1].log_softmax(-1)
        tokens.append(int(chances[:END].argmax()))
        reply.append(float(chances[tokens[-1]]))
    return {"prompt": prompt, "tokens": tokens[len(PROMPT) :], "reply": reply}
