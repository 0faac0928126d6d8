"""A tiny embedder or reranker for each family, and for each setting that changes its answer."""

import functools
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import tensorkiln
from support.checkpoints import Tiny, edit_json
from support.encoders import (
    FAMILIES,
    NO,
    POOLING_FLAGS,
    WIDTH,
    YES,
    write_embedder,
    write_modules,
    write_reranker,
    write_transformer,
)
from support.families import FULL, SLIDING
from support.paths import DATA

SAMPLES, STORED = DATA / "encoders.json", slice(None, None, 7)
"""`scripts/write_task_samples.py` writes it, with these of a vector's dimensions."""
LONG = "What is the capital of a country that has no towns? Nobody asked before, and so nobody knows."
TEXTS = ["The cat", "", " Café  Zürich\tжизнь 中文 \N{CAT} ", LONG, "a <pad> <|endoftext|> [SEP] b"]
QUERY = "what is it?"
PROMPTS = {"query": "query: ", "passage": "the text is "}
RERANKING_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role[0] }}:{{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}a:"
)
CHAT_TEMPLATE = "{% for m in messages if m.role in ['user', 'system'] %}<|im_start|>{{ m.content }}.{% endfor %}"


@dataclass(frozen=True)
class Case:
    kind: str
    write: Callable
    edits: tuple[Callable, ...] = ()
    """Each takes the folder."""
    texts: tuple[str, ...] = tuple(TEXTS)
    query: str = QUERY
    options: dict = field(default_factory=dict)
    """Of `embed` or `score`, which sentence-transformers names alike."""

    def written(self, folder):
        self.write(folder)
        for edit in self.edits:
            edit(folder)
        return folder

    def load(self, source, **options):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* has no modules.json")
            return getattr(tensorkiln, f"load_{self.kind}")(source, **options)

    def answers(self, model):
        """A row for each text."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* texts were cut")
            if self.kind == "embedder":
                return model.embed(self.texts, **self.options)
            return model.score(self.query, self.texts, **self.options)[:, None]


def editing(file, **changes):
    return lambda folder: edit_json(folder / file, **changes)


def removing(*files):
    return lambda folder: [(folder / file).unlink() for file in files]


def templated(template):
    return lambda folder: (folder / "chat_template.jinja").write_text(template)


def dense(depth=WIDTH, width=WIDTH, activation="modules.activation.Tanh", **others):
    sizes = {"in_features": depth, "out_features": width}
    return "Dense", sizes | {"bias": True, "activation_function": f"torch.nn.{activation}"} | others


def _stored(dtype, shards=1):
    def store(folder):
        tensors = {name: each.astype(dtype) for name, each in load_file(folder / "model.safetensors").items()}
        (folder / "model.safetensors").unlink()
        Tiny(folder, {}, tensors).write_weights(shards)
        if shards > 1:
            edit_json(folder / "model.safetensors.index.json", metadata={})

    return store


def _keep_only_word_pieces(folder):
    numbers = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    (folder / "vocab.txt").write_text("".join(f"{piece}\n" for piece in sorted(numbers, key=numbers.get)), "utf-8")
    (folder / "tokenizer.json").unlink()


def _keep_training_settings(direction):
    def keep(folder):
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.enable_truncation(9, direction=direction), tokenizer.enable_padding(length=9)
        tokenizer.save(str(folder / "tokenizer.json"))

    return keep


def _borrow_tokenizer(family):
    def borrow(folder):
        for file in write_transformer(folder / "other", family, "Model").glob("tokenizer*"):
            file.replace(folder / file.name)

    return borrow


def _nest_transformer(folder):
    (inner := folder / "0_Transformer").mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json", _TOKENIZER, _TRANSFORMER):
        (folder / name).rename(inner / name)
    first, *others = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([first | {"path": inner.name}, *others]))


def _scoring_by_logits(**tokens):
    def edit(folder):
        write_modules(folder, [("LogitScore", tokens)])
        use = {"method": "forward", "method_output_name": "logits"}
        settings = {"modality_config": {"text": use, "message": use | {"format": "flat"}}}
        settings["processing_kwargs"] = {"chat_template": {"add_generation_prompt": True}}
        edit_json(
            folder / _TRANSFORMER, transformer_task="text-generation", module_output_name="causal_logits", **settings
        )
        edit_json(folder / _SETTINGS, model_type="CrossEncoder", activation_fn=_IDENTITY, prompts=PROMPTS)
        edit_json(folder / _SETTINGS, default_prompt_name="query")

    return edit


def _case(kind, write, family, *edits, texts=TEXTS, query=QUERY, options=None, **settings):
    return Case(kind, functools.partial(write, family=family, **settings), edits, tuple(texts), query, options or {})


_embedder = functools.partial(_case, "embedder", write_embedder)
_reranker = functools.partial(_case, "reranker", write_reranker)
_TOKENIZER, _TRANSFORMER = "tokenizer_config.json", "sentence_bert_config.json"
_SETTINGS, _IDENTITY = "config_sentence_transformers.json", "torch.nn.modules.linear.Identity"
_LEFT, _UNPOOLED = editing(_TOKENIZER, truncation_side="left"), editing("1_Pooling/config.json", include_prompt=False)
_PROMPTED = {"settings": {"prompts": PROMPTS}, "options": {"prompt_name": "query"}}
_CHAT = {"texts": TEXTS[:-1]}  # in a message, the name of a special token stays text, where transformers reads it
_CAUSAL = functools.partial(_case, "reranker", write_transformer, "qwen3", head="ForCausalLM", **_CHAT)
_PAIRS = {"texts": [LONG[:length] for length in (3, 34, 36, 37, 38, 60, 80, 200)]}
_BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
_ROPES = {FULL: {"rope_type": "default", "rope_theta": 900.0}, SLIDING: {"rope_type": "default", "rope_theta": 50.0}}
_FAR = {"texts": [LONG * 3, *TEXTS[:1]]}
_LONGER = editing(_TRANSFORMER, max_seq_length=158)
_SCORES = dense(WIDTH, 1, "modules.linear.Identity", module_output_name="scores")

CASES = {
    **{f"{family} embeds": _embedder(family) for family in FAMILIES},
    **{f"{family} reranks": _reranker(family) for family in FAMILIES},
    "cls": _embedder("bert", pooling="cls", steps=()),
    "all poolings": _embedder("bert", pooling=list(POOLING_FLAGS), steps=()),
    "poolings in their own order": _embedder(
        "roberta", editing("1_Pooling/config.json", pooling_mode=["lasttoken", "max", "cls"]), steps=()
    ),
    "all poolings, without the prompt": _embedder("bert", _UNPOOLED, pooling=list(POOLING_FLAGS), **_PROMPTED),
    "cls, without the prompt": _embedder("roberta", _UNPOOLED, pooling="cls", **_PROMPTED),
    "a default prompt": _embedder("bert", settings={"prompts": PROMPTS, "default_prompt_name": "passage"}),
    "dense layers": _embedder(
        "distilbert",
        steps=[
            dense(WIDTH, 24),
            ("Dropout", {"dropout": 0.5}),
            dense(24, 24, "modules.activation.GELU", use_residual=True),
            ("LayerNorm", {"dimension": 24}),
            dense(24, 40, "modules.linear.Identity", bias=False, use_residual=True),
            "Normalize",
            dense(40, 16, "ReLU"),
        ],
    ),
    "truncate_dim": _embedder("bert", settings={"truncate_dim": 20}),
    "lowered by the module": _embedder("roberta", editing(_TRANSFORMER, do_lower_case=True)),
    "cased": _embedder("bert", editing(_TOKENIZER, do_lower_case=False, tokenize_chinese_chars=False)),
    "accents kept": _embedder("mpnet", editing(_TOKENIZER, strip_accents=False)),
    "a space in front": _embedder("roberta", editing(_TOKENIZER, add_prefix_space=True)),
    "vocab.txt alone": _reranker("bert", _keep_only_word_pieces),
    "vocab.txt alone, cased": _embedder("bert", _keep_only_word_pieces, editing(_TOKENIZER, do_lower_case=False)),
    "no tokenizer_config.json": _reranker("bert", removing(_TOKENIZER), texts=[*TEXTS, LONG * 3]),
    "a tokenizer saved in training": _embedder("bert", _keep_training_settings("right")),
    "a tokenizer that cuts the start": _embedder("bert", _keep_training_settings("left")),
    "bert with XLM-RoBERTa's tokenizer": _reranker("bert", _borrow_tokenizer("xlm-roberta")),
    "no modules.json": _case("embedder", write_transformer, "bert", head="Model"),
    "the transformer in a folder": _embedder("bert", _nest_transformer),
    "leave to run code": _embedder("bert", editing(_TRANSFORMER, model_args={"trust_remote_code": True})),
    "cut at the start": _embedder("xlm-roberta", _LEFT),
    "pairs cut": _reranker("bert", query=LONG[:37], **_PAIRS),
    "pairs cut, with a long query": _reranker("bert", query=LONG, **_PAIRS),
    "pairs cut at the start": _reranker("roberta", _LEFT, query=LONG[:36], **_PAIRS),
    "a query's prompt": _reranker("bert", options={"prompt": "query: "}),
    "an old activation": _reranker("bert", sbert_ce_default_activation_function=_IDENTITY),
    "an activation": _reranker("bert", sentence_transformers={"activation_fn": "torch.nn.modules.activation.Tanh"}),
    "other layers": _embedder("bert", hidden_act="gelu_new", layer_norm_eps=0.1, type_vocab_size=1),
    "another padding token": _embedder("xlm-roberta", pad_token_id=0, hidden_act="relu"),
    "mpnet, far apart": _embedder("mpnet", _LONGER, **_FAR),
    "modernbert, far apart": _embedder(
        "modernbert", _LONGER, local_attention=71, local_rope_theta=30.0, global_rope_theta=500.0, pooling="cls", **_FAR
    ),
    "modernbert, biases": _reranker("modernbert", classifier_pooling="mean", classifier_activation="silu", **_BIASES),
    "modernbert, new": _embedder("modernbert", layer_types=[SLIDING, FULL], rope_parameters=_ROPES),
    "a head of modules": _case(
        "reranker",
        write_embedder,
        "modernbert",
        pooling="cls",
        steps=[dense(activation="GELU", bias=False), ("LayerNorm", {"dimension": WIDTH}), _SCORES],
        settings={"model_type": "CrossEncoder", "activation_fn": _IDENTITY},
    ),
    "Qwen3-Embedding": _embedder(
        "qwen3",
        removing(_TRANSFORMER),
        templated(CHAT_TEMPLATE),
        editing(_TOKENIZER, padding_side="left", add_bos_token=False),
        pooling="lasttoken",
        architectures=["Qwen3ForCausalLM"],
        tie_word_embeddings=True,
        **_PROMPTED,
    ),
    "qwen3, window": _embedder("qwen3", use_sliding_window=True, sliding_window=5, layer_types=[SLIDING, FULL]),
    "qwen3 classifies a chat": _reranker("qwen3", templated(RERANKING_TEMPLATE), **_CHAT),
    "qwen3 says yes or no": _CAUSAL(templated(RERANKING_TEMPLATE), tie_word_embeddings=True),
    "Qwen3-Reranker": _CAUSAL(templated(RERANKING_TEMPLATE), _scoring_by_logits(true_token_id=YES, false_token_id=NO)),
    "qwen3 says yes, cut at the start": _CAUSAL(
        templated(RERANKING_TEMPLATE), _LEFT, _scoring_by_logits(true_token_id=YES)
    ),
    "f16 in shards": _embedder("bert", _stored(np.float16, 3)),
    "bf16": _reranker("modernbert", _stored(ml_dtypes.bfloat16)),
}
POOLINGS = {
    f"{family}, {mode}": _embedder(family, _UNPOOLED, pooling=mode, steps=(), **_PROMPTED)
    for family in ("bert", "modernbert", "qwen3")
    for mode in POOLING_FLAGS
}
"""Of these no answers are stored."""


@functools.cache
def _samples():
    return json.loads(SAMPLES.read_text())


def assert_as_recorded(name, model, tolerance=1e-4):
    np.testing.assert_allclose(CASES[name].answers(model)[:, STORED], _samples()[name], rtol=0, atol=tolerance)
