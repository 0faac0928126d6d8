"""A tiny random Whisper, laid out as on the hub, and a sound that passes for speech."""

import numpy as np
from safetensors.numpy import save_file

from support.checkpoints import byte_tokenizer, edit_json
from support.families import random_weights

RATE, WINDOW = 16_000, 4
"""Samples a second, and the seconds of a window."""
LANGUAGES = ("en", "de", "fr")
END = 256
"""Each byte is the token of its own number, and the special tokens begin here."""
CONFIG = {
    "model_type": "whisper",
    "architectures": ["WhisperForConditionalGeneration"],
    "num_mel_bins": 80,
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "max_source_positions": 50 * WINDOW,
    "max_target_positions": 32,
    "bos_token_id": END,
    "eos_token_id": END,
    "pad_token_id": END,
    "decoder_start_token_id": END + 1,
}


def babble(seconds, rate=RATE, pitch=220):
    """A tone with overtones that swells three times a second."""
    times = np.arange(round(seconds * rate)) / rate
    tone = sum(np.sin(2 * np.pi * pitch * multiple * times) / multiple for multiple in (1, 2, 3, 5))
    return (0.2 * tone * np.sin(3 * np.pi * times) ** 2).astype(np.float32)


def special_tokens(languages=LANGUAGES):
    """By their bare names. The timestamps follow the last."""
    later = ("translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps")
    return {name: token for token, name in enumerate(("endoftext", "startoftranscript", *languages, *later), END)}


def write_whisper(folder, languages=LANGUAGES, *, is_multilingual=True, **changes):
    """It writes only small letters and spaces. `changes` are those of config.json."""
    folder.mkdir(exist_ok=True, parents=True)
    special, config = special_tokens(languages), CONFIG | changes
    config["vocab_size"] = special["notimestamps"] + 2 + config["max_source_positions"]
    edit_json(folder / "config.json", **config)
    tensors = random_weights(_shapes(config))
    tensors["model.decoder.embed_positions.weight"] *= 12  # so that it does not repeat itself
    head = tensors.get("proj_out.weight", tensors["model.decoder.embed_tokens.weight"])
    head[ord("a") : ord("z") + 1] *= 3.5  # so that text outweighs timestamps
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tokenizer = byte_tokenizer(special=[f"<|{name}|>" for name in special])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"), "<|endoftext|>")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="WhisperTokenizer", **named)
    seconds = config["max_source_positions"] // 50
    features = {"feature_size": config["num_mel_bins"], "chunk_length": seconds, "n_samples": seconds * RATE}
    edit_json(folder / "preprocessor_config.json", feature_extractor_type="WhisperFeatureExtractor", **features)
    edit_json(folder / "generation_config.json", **_generation(config, special, languages if is_multilingual else ()))
    return folder


def _generation(config, special, languages):
    unwritten = [byte for byte in range(END) if not (chr(byte) == " " or "a" <= chr(byte) <= "z")]
    settings = {name: value for name, value in config.items() if name.endswith("token_id")} | {
        "is_multilingual": bool(languages),
        "suppress_tokens": [*unwritten, *range(END + 1, special["notimestamps"])],
        "begin_suppress_tokens": [ord(" "), END],
        "max_initial_timestamp_index": 10,
        "max_length": config["max_target_positions"],
        "no_timestamps_token_id": special["notimestamps"],
        "prev_sot_token_id": special["startofprev"],
    }
    if languages:
        settings["lang_to_id"] = {f"<|{code}|>": special[code] for code in languages}
        settings["task_to_id"] = {task: special[task] for task in ("transcribe", "translate")}
    return settings


def _shapes(config):
    width = config["d_model"]
    layers = {"encoder.conv1": (width, config["num_mel_bins"], 3), "encoder.conv2": (width, width, 3)}
    for half, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        inner, layers[f"{half}.layer_norm"] = config[f"{half}_ffn_dim"], (width,)
        layer = {"fc1": (inner, width), "fc2": (width, inner), "final_layer_norm": (width,)}
        layer |= {f"{name}.{part}_proj": (width, width) for name in attentions for part in ("q", "k", "v", "out")}
        layer |= {f"{name}_layer_norm": (width,) for name in attentions}
        for number in range(config[f"{half}_layers"]):
            layers |= {f"{half}.layers.{number}.{name}": shape for name, shape in layer.items()}
    shapes = {f"model.{name}.bias": shape[:1] for name, shape in layers.items() if not name.endswith("k_proj")}
    layers["encoder.embed_positions"] = config["max_source_positions"], width
    layers["decoder.embed_positions"] = config["max_target_positions"], width
    layers["decoder.embed_tokens"] = config["vocab_size"], width
    head = {} if config.get("tie_word_embeddings", True) else {"proj_out.weight": (config["vocab_size"], width)}
    return shapes | {f"model.{name}.weight": shape for name, shape in layers.items()} | head
