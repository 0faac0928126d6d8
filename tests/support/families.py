"""A tiny checkpoint for each family and for each setting that changes its answer."""

import functools
import json
import zlib

import numpy as np
from safetensors.numpy import save_file

from support.checkpoints import byte_tokenizer, edit_json
from support.paths import DATA

SAMPLES = DATA / "families.json"
"""`scripts/write_family_samples.py` writes it."""
PROMPT = np.random.RandomState(1).randint(0, 256, 270).tolist()
REPLY_TOKENS, SCORED = 8, slice(None, None, -29)
"""The tokens of the prompt whose log-probabilities are stored."""

FULL, SLIDING = "full_attention", "sliding_attention"
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 1024}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_TOKENS = {"vocab_size": 258, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
_FIRST = "original_max_position_embeddings"
_YARN = {"rope_type": "yarn", "factor": 4.0, _FIRST: 256}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, _FIRST: 128}
_SWITCH = len(PROMPT) + 3
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 21}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 2.0}
_GRANITE4 = _GRANITE | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0}
_GRANITE4 |= {"shared_intermediate_size": 64, "mamba_n_heads": 1, "mamba_expand": 2, "tie_word_embeddings": True}
_GRANITE4 |= {"mamba_n_groups": 1, "mamba_d_conv": 4, "mamba_d_state": 8}
_LFM2 = {"num_hidden_layers": 3, "block_ff_dim": 90, "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.0}
_LFM2 |= {"block_auto_adjust_ff_dim": True, "norm_eps": 1e-3, "conv_L_cache": 3}
_GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 300, **_TOKENS}


def _config(model_type, **changes):
    return {"model_type": model_type, **_SIZES, **_HEADS, **_TOKENS, "rms_norm_eps": 1e-3, **changes}


def _longrope(pairs, **others):
    return {"short_factor": [1.0, 1.1, 1.3, 1.6][:pairs], "long_factor": [1.2, 2.0, 3.5, 6.0][:pairs], **others}


CONVERTIBLE = {
    "llama": _config("llama", rope_scaling=_LLAMA3, rope_theta=300.0),
    "llama, biases": _config("llama", attention_bias=True, mlp_bias=True, head_dim=16, tie_word_embeddings=True),
    "mistral": _config("mistral", sliding_window=None, rope_scaling={"type": "linear", "factor": 3.0}),
    "qwen2": _config("qwen2", rope_scaling=_YARN, sliding_window=9, max_window_layers=1),
    "smollm3": _config("smollm3", num_hidden_layers=4, no_rope_layers=[1, 1, 1, 0], rope_theta=500.0),
    "qwen3": _config("qwen3", head_dim=16, rope_scaling=_YARN | {"attention_factor": 1.3, "beta_fast": 8.0}),
    "qwen3_moe": _config("qwen3_moe", **_EXPERTS, norm_topk_prob=True),
    "gemma3_text": _config(
        "gemma3_text",
        **_GEMMA,
        num_hidden_layers=6,
        final_logit_softcapping=3.0,
        rope_local_base_freq=100.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "phi3": _config(
        "phi3", rope_scaling=_longrope(3, type="longrope"), partial_rotary_factor=0.75, **{_FIRST: _SWITCH}
    ),
    "phi3, window": _config("phi3", sliding_window=70, **{_FIRST: 1024}),
    "granite": _config("granite", **_GRANITE),
    "granitemoehybrid": _config("granitemoehybrid", **_GRANITE4, position_embedding_type="rope"),
    "lfm2": _config("lfm2", **_LFM2, layer_types=["conv", FULL, "conv"]),
    "gpt2": _GPT2 | {"n_ctx": 300, "layer_norm_epsilon": 1e-3},
}
"""A GGUF file can say all that these do."""
CASES = CONVERTIBLE | {
    "llama, mscale": _config("llama", rope_parameters=_YARN | {"mscale": 0.7, "mscale_all_dim": 1.4, "rope_theta": 90}),
    "llama, untruncated": _config("llama", hidden_act="gelu", rope_scaling=_YARN | {"truncate": False, "factor": None}),
    "llama, longrope": _config("llama", rope_scaling=_longrope(4, rope_type="longrope", factor=9.0, **{_FIRST: 99})),
    "mistral, window": _config("mistral", sliding_window=64),
    "qwen2, window": _config("qwen2", use_sliding_window=True, sliding_window=65, max_window_layers=1),
    "qwen3, window": _config(
        "qwen3", use_sliding_window=True, sliding_window=5, layer_types=[SLIDING, FULL], attention_bias=True
    ),
    "smollm3, window": _config("smollm3", no_rope_layer_interval=2, use_sliding_window=True, sliding_window=30),
    "qwen3_moe, dense layer": _config(
        "qwen3_moe", **_EXPERTS, mlp_only_layers=[0], use_sliding_window=True, sliding_window=40
    ),
    "qwen3_moe, sparse step": _config("qwen3_moe", **_EXPERTS | {"num_experts_per_tok": 1}, decoder_sparse_step=2),
    "gemma3_text, pattern": _config(
        "gemma3_text", **_GEMMA | {"query_pre_attn_scalar": 9}, sliding_window_pattern=2, attention_bias=True
    ),
    "gemma3_text, new": _config(
        "gemma3_text",
        **_GEMMA,
        layer_types=[FULL, SLIDING],
        tie_word_embeddings=False,
        rope_parameters={FULL: _YARN | {"rope_theta": 900.0}, SLIDING: {"rope_type": "default", "rope_theta": 50.0}},
    ),
    "phi3, yarn": _config("phi3", rope_scaling=_longrope(4, type="yarn"), **{_FIRST: 100}),
    "phi3, new": _config("phi3", rope_parameters=_longrope(4, rope_type="longrope", rope_theta=70.0, **{_FIRST: 100})),
    "granite, biases": _config("granite", **_GRANITE, attention_bias=True, mlp_bias=True),
    "granitemoehybrid, unrotated": _config("granitemoehybrid", **_GRANITE4, position_embedding_type="nope"),
    "lfm2, biases": _config("lfm2", **_LFM2 | {"conv_L_cache": 4}, full_attn_idxs=[2], conv_bias=True),
    "gpt2, scales": _GPT2 | {"n_inner": 40, "scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"},
    "gpt2, unscaled": _GPT2 | {"scale_attn_weights": False, "tie_word_embeddings": False},
}


@functools.cache
def sample(case):
    """The shapes of its tensors, transformers' answers, and perhaps the keys that llama.cpp's converter gave it."""
    return json.loads(SAMPLES.read_text())[case]


def random_weights(shapes):
    """Each depends only on its name and shape, in any version of NumPy."""

    def draw(name, shape):
        random = np.random.RandomState(zlib.crc32(name.encode()))
        if len(shape) == 1 and name.endswith("weight"):
            return random.uniform(0.5, 1.5, shape)
        return random.normal(0, 0.5 if "conv.conv" in name else 0.2, shape)

    return {name: draw(name, shape).astype(np.float32) for name, shape in shapes.items()}


def write_family(folder, config, shapes):
    folder.mkdir(exist_ok=True)
    edit_json(folder / "config.json", **config)
    save_file(random_weights(shapes), folder / "model.safetensors", {"format": "pt"})
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def answers(model):
    """The log-probabilities of the prompt's tokens but the first, the greedy reply, and its log-probabilities."""
    scoring = model.generate(PROMPT, raw=True, prompt_logprobs=True, max_tokens=0)
    reply = model.generate(PROMPT, raw=True, logprobs=True, max_tokens=REPLY_TOKENS, logit_bias={257: -100})
    list(scoring), list(reply)
    return {
        "prompt": [each.logprob for each in scoring.prompt_logprobs],
        "tokens": reply.tokens,
        "reply": [each.logprob for each in reply.logprobs],
    }


def assert_answers(model, want, scored=SCORED):
    got = answers(model)
    np.testing.assert_allclose(got["prompt"][scored], want["prompt"], atol=1e-4)
    assert got["tokens"] == want["tokens"]
    np.testing.assert_allclose(got["reply"], want["reply"], atol=1e-4)
