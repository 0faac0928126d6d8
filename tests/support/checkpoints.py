"""Tiny random language models, and what they compute, in float64 and without a cache."""

import json
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ("<|start|>", "<|end|>")
START, END = 256, 257
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ bos_token }}{{ message.role[0] }}:{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}{{ bos_token }}a:{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 640,
    "rms_norm_eps": 1e-5,
    "eos_token_id": END,
}


def byte_tokenizer(special=SPECIAL_TOKENS):
    """Each byte is the token of its own number."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(byte): byte for byte in visible} | {chr(256 + place): byte for place, byte in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def chat_tokens(*turns):
    """What the template makes of ("u", "hello") and the like."""
    said = [token for role, text in turns for token in (START, *f"{role}:{text}".encode(), END)]
    return [*said, START, *b"a:"]


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def random_tensors(config, dtype):
    """The head favours letters, so that replies are text and do not end by themselves."""
    random, width, inner = np.random.default_rng(0), config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    shapes = {"self_attn.q_proj": (queries, width), "self_attn.k_proj": (keys, width)}
    shapes |= {"self_attn.v_proj": (keys, width), "self_attn.o_proj": (width, queries)}
    shapes |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    tensors = {"model.embed_tokens.weight": random.normal(0, 0.3, (config["vocab_size"], width))}
    tensors["model.norm.weight"] = random.uniform(0.5, 1.5, width)
    if not config.get("tie_word_embeddings"):
        tensors["lm_head.weight"] = random.normal(0, 0.01, (config["vocab_size"], width))
        tensors["lm_head.weight"][ord("a") : ord("z") + 1] *= 30
    for layer in range(config["num_hidden_layers"]):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{norm}.weight"] = random.uniform(0.5, 1.5, width)
        for name, shape in shapes.items():
            tensors[f"model.layers.{layer}.{name}.weight"] = random.normal(0, shape[1] ** -0.5, shape)
            is_qwen_bias = config["model_type"] == "qwen2" and name[-6:] in ("q_proj", "k_proj", "v_proj")
            if is_qwen_bias or config.get("mlp_bias" if "mlp" in name else "attention_bias"):
                tensors[f"model.layers.{layer}.{name}.bias"] = random.normal(0, 0.3, shape[0])
    return {name: tensor.astype(dtype) for name, tensor in tensors.items()}


@dataclass
class Tiny:
    folder: Path
    config: dict
    tensors: dict

    def frequencies(self, size):
        rope = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        plain = rope.get("rope_theta", self.config.get("rope_theta", 1e4)) ** (-np.arange(0, size, 2) / size)
        if "low_freq_factor" not in rope:
            return plain / rope.get("factor", 1)
        low, high, waves = rope["low_freq_factor"], rope["high_freq_factor"], 2 * np.pi / plain
        first = rope["original_max_position_embeddings"]
        smooth = (first / waves - low) / (high - low)
        between = (1 - smooth) * plain / rope["factor"] + smooth * plain
        return np.select([waves < first / high, waves > first / low], [plain, plain / rope["factor"]], between)

    def logits(self, tokens, windows=None, unrotated=()):
        """For every position. `windows` maps a layer's number to its sliding window."""
        tensors, config = {name: tensor.astype(float) for name, tensor in self.tensors.items()}, self.config
        positions = np.arange(len(tokens))
        distances = positions[:, None] - positions

        def linear(x, name):
            return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

        def norm(x, name):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * tensors[f"{name}.weight"]

        def heads(x, count):
            split = x.reshape(len(x), count, -1).transpose(1, 0, 2)
            return split.repeat(config["num_attention_heads"] // count, 0)

        def rotate(x):
            first, second = np.split(x, 2, -1)
            turned = (first + 1j * second) * np.exp(1j * np.outer(positions, self.frequencies(x.shape[-1])))
            return np.concatenate([turned.real, turned.imag], -1)

        x = tensors["model.embed_tokens.weight"][tokens]
        for number in range(config["num_hidden_layers"]):
            layer = f"model.layers.{number}"
            y = norm(x, f"{layer}.input_layernorm")
            query = heads(linear(y, f"{layer}.self_attn.q_proj"), config["num_attention_heads"])
            key, value = (heads(linear(y, f"{layer}.self_attn.{p}_proj"), config["num_key_value_heads"]) for p in "kv")
            if number not in unrotated:
                query, key = rotate(query), rotate(key)
            is_seen = (distances >= 0) & (distances < (windows or {}).get(number, np.inf))
            weights = np.exp(query @ key.transpose(0, 2, 1) / np.sqrt(key.shape[-1])) * is_seen
            mixed = weights / weights.sum(-1, keepdims=True) @ value
            x = x + linear(mixed.transpose(1, 0, 2).reshape(len(x), -1), f"{layer}.self_attn.o_proj")
            y = norm(x, f"{layer}.post_attention_layernorm")
            gate, up = linear(y, f"{layer}.mlp.gate_proj"), linear(y, f"{layer}.mlp.up_proj")
            x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
        return norm(x, "model.norm") @ tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"]).T

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]

    def answer(self, count, *turns):
        return bytes(self.greedy(chat_tokens(*turns), count)).decode()

    def write_weights(self, shards=1):
        if shards == 1:
            return save_file(self.tensors, self.folder / "model.safetensors")
        files = {name: f"model-{place % shards}.safetensors" for place, name in enumerate(self.tensors)}
        for file in set(files.values()):
            save_file({name: self.tensors[name] for name in files if files[name] == file}, self.folder / file)
        edit_json(self.folder / "model.safetensors.index.json", weight_map=files)


def write_checkpoint(folder, dtype=ml_dtypes.bfloat16, shards=1, **changes):
    folder.mkdir(exist_ok=True)
    config = CONFIG | changes
    tiny = Tiny(folder, config, random_tensors(config, dtype))
    tiny.write_weights(shards)
    edit_json(folder / "config.json", **config)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    names = {"bos_token": SPECIAL_TOKENS[0], "eos_token": {"content": SPECIAL_TOKENS[1]}}
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE, **names)
    return tiny
