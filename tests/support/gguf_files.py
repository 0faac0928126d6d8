"""Writes GGUF files, also such as no converter would."""

import struct
from typing import NamedTuple

import numpy as np

from support.checkpoints import END, START, TEMPLATE, byte_tokenizer
from support.families import CASES, random_weights, sample
from tensorkiln.formats.source import Source
from tensorkiln.tasks.text.gguf.file import GgufFile

_NUMBERS = {bool: (7, "?"), int: (11, "q"), float: (6, "f")}
_STRING, _ARRAY, _ALIGNMENT = 8, 9, 32
_TOKENS = list(map(byte_tokenizer().id_to_token, range(END + 1)))
BYTE_LEVEL = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": _TOKENS,
    "tokenizer.ggml.token_type": [1] * 256 + [3, 3],
    "tokenizer.ggml.merges": [],
    "tokenizer.ggml.bos_token_id": START,
    "tokenizer.ggml.eos_token_id": END,
    "tokenizer.chat_template": TEMPLATE,
}
_PIECES = ["<unk>", "\u2581", "h", "i", "hi", "\u2581hi", *(f"<0x{byte:02X}>" for byte in range(250)), "<s>", "</s>"]
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": _PIECES,
    "tokenizer.ggml.token_type": [2] + [1] * 5 + [6] * 250 + [3, 3],
    "tokenizer.ggml.scores": [-float(number) for number in range(len(_PIECES))],
    "tokenizer.ggml.merges": None,
}
OPTIONAL_KEYS = [
    *(
        f"{{}}.rope.scaling.{key}"
        for key in ["type", "factor", "original_context_length", "yarn_beta_fast", "attn_factor"]
    ),
    *(
        f"{{}}.attention.{key}"
        for key in ["sliding_window", "sliding_window_pattern", "key_length", "rope_pattern", "scale"]
    ),
    *(f"{{}}.{key}" for key in ["rope.dimension_count", "expert_used_count", "final_logit_softcapping"]),
    *(f"tokenizer.ggml.{key}" for key in ["add_bos_token", "add_space_prefix", "eot_token_id", "unknown_token_id"]),
    *(f"general.sampling.{key}" for key in ["temp", "top_k", "top_p", "min_p", "penalty_repeat"]),
    *["general.alignment", "split.count", "split.no"],
]
"""With a place for the architecture's name."""


class Tensor(NamedTuple):
    shape: tuple
    type: int
    data: bytes


def _text(text):
    return struct.pack("<Q", len(data := text.encode())) + data


def _value(value):
    items = value if isinstance(value, list) else [value]
    kind, code = _NUMBERS.get(type(items[0]) if items else str, (_STRING, ""))
    head = struct.pack("<IIQ", _ARRAY, kind, len(items)) if items is value else struct.pack("<I", kind)
    return head + (struct.pack(f"<{len(items)}{code}", *items) if code else b"".join(map(_text, items)))


def _padded(data):
    return data + bytes(-len(data) % _ALIGNMENT)


def gguf_bytes(keys, tensors, offsets=None):
    """A key that is None is left out. `offsets` are written in place of the true ones."""
    keys, body = {name: value for name, value in keys.items() if value is not None}, b""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    header += b"".join(_text(name) + _value(value) for name, value in keys.items())
    for name, (shape, kind, data) in tensors.items():
        offset = (offsets or {}).get(name, len(body))
        header += _text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)
        body += _padded(data)
    return _padded(header) + body


def parts_of(data):
    """The reverse of `gguf_bytes`."""
    import gguf

    file = GgufFile(Source(data))
    return file.metadata, {
        name: Tensor(each.shape, gguf.GGMLQuantizationType[each.type.upper()].value, each.stored().array.tobytes())
        for name, each in file.tensors.items()
    }


def converted_weights(config, keys, shapes):
    """As llama.cpp's converter names and arranges them. `scripts/write_family_samples.py` checks that."""
    import gguf

    architecture, weights = keys["general.architecture"], random_weights(shapes)
    [known] = [each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names, converted = gguf.get_tensor_name_map(known, keys[f"{architecture}.block_count"]), {}
    for name in [name for name in weights if "shared_mlp" in name or name.endswith("gate_up_proj")]:
        module = name.rsplit(".", 1)[0].replace("shared_mlp.input_linear", "mlp")
        if "output_linear" in name:
            weights[name.replace("shared_mlp.output_linear", "mlp.down_proj")] = weights.pop(name)
        else:
            weights[f"{module}.gate_proj"], weights[f"{module}.up_proj"] = np.split(weights.pop(name), 2, -2)
    for name, array in weights.items():
        module, suffix = (name, "weight") if name.endswith("_proj") else name.rsplit(".", 1)
        if architecture in ("llama", "smollm3", "granite") and module.endswith(("q_proj", "k_proj")):
            heads = config["num_attention_heads" if module.endswith("q_proj") else "num_key_value_heads"]
            halves = np.arange(len(array)).reshape(heads, 2, -1)
            array = array[halves.transpose(0, 2, 1).ravel()]
        array = array.T if architecture == "gpt2" and ".c_" in name else array[:, 0] if "conv.conv" in name else array
        converted[f"{names.get_name(module)}.{suffix}"] = array + (architecture == "gemma3" and "norm" in name)
    scaling = config.get("rope_scaling") or {}
    if "long_factor" in scaling:
        converted |= {f"rope_factors_{kind}.weight": scaling[f"{kind}_factor"] for kind in ("long", "short")}
    if "low_freq_factor" in scaling:
        turns = scaling["original_max_position_embeddings"] * config["rope_theta"] ** -np.arange(0, 1, 0.25) / 2 / np.pi
        kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
        converted["rope_freqs.weight"] = 1 / (kept + (1 - kept) / scaling["factor"])
    return {name: np.float32(array) for name, array in converted.items()}


def as_tensor(array, type_name="F32"):
    import gguf

    kind = gguf.GGMLQuantizationType[type_name]
    return Tensor(array.shape, kind.value, gguf.quantize(np.ascontiguousarray(array), kind).tobytes())


def family_parts(case, type_name="F32"):
    """The keys and the tensors. The matrices that have whole blocks are of the type."""
    keys = sample(case)["keys"]
    return keys | BYTE_LEVEL, {
        name: as_tensor(x, type_name if x.ndim > 1 and not x.shape[-1] % 32 and "_inp" not in name else "F32")
        for name, x in converted_weights(CASES[case], keys, sample(case)["shapes"]).items()
    }
