"""Tiny random embedders and rerankers, laid out as on the hub."""

import json
import string

from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from support.checkpoints import byte_tokenizer, edit_json
from support.families import random_weights

WIDTH, LONGEST = 32, 64
"""Of a vector, and the tokens at which a text is cut. Most letters are a token each."""
_INNER, _LAYERS, _HEADS = 64, 2, 4
_SIZES = {"hidden_size": WIDTH, "intermediate_size": _INNER, "num_hidden_layers": _LAYERS}
_SIZES |= {"num_attention_heads": _HEADS, "max_position_embeddings": 160, "vocab_size": 300}
_BERT = _SIZES | {"layer_norm_eps": 1e-3}
_ROBERTA = _BERT | {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "type_vocab_size": 1}
_MODERN = {"pad_token_id": 258, "cls_token_id": 256, "sep_token_id": 257, "bos_token_id": 256, "eos_token_id": 257}
_DISTIL = {"dim": WIDTH, "hidden_dim": _INNER, "n_layers": _LAYERS, "n_heads": _HEADS}
FAMILIES = {
    "bert": ("Bert", _BERT),
    "distilbert": ("DistilBert", _DISTIL | {"max_position_embeddings": 160, "vocab_size": 300}),
    "roberta": ("Roberta", _ROBERTA),
    "xlm-roberta": ("XLMRoberta", _ROBERTA),
    "camembert": ("Camembert", _ROBERTA),
    "mpnet": ("MPNet", _BERT | {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}),
    "modernbert": ("ModernBert", _SIZES | _MODERN | {"local_attention": 10, "global_attn_every_n_layers": 2}),
    "qwen3": ("Qwen3", _SIZES | {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 256}),
}
"""By `model_type`: how transformers' classes begin, and the configuration."""
_LETTERS = [*string.ascii_letters, *string.digits, *"éüßñабвгдеимпртή"]
_WORDS = ["the", "cat", "query", "what", "is"]
_MARKS = [*string.punctuation, *"中文"]
_BRACKETED = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
_ANGLED = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "mask_token": "<mask>"}
_ENDS = {"cls_token": "<s>", "sep_token": "</s>"}
YES, NO = 259, 260
"""Qwen3's tokens for those words."""
POOLING_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


def write_embedder(folder, family="bert", *, pooling="mean", steps=("Normalize",), settings=None, **changes):
    """`pooling` is a mode or several. A step is a module's name, or that and its configuration.

    `settings` are those of sentence-transformers, such as `prompts`, and `changes` those of config.json.
    """
    write_transformer(folder, family, "Model", **changes)
    modes = [pooling] if isinstance(pooling, str) else pooling
    flags = {f"pooling_mode_{flag}": mode in modes for mode, flag in POOLING_FLAGS.items()}
    write_modules(folder, [("Pooling", flags | {"word_embedding_dimension": WIDTH}), *steps])
    edit_json(folder / "sentence_bert_config.json", max_seq_length=LONGEST, do_lower_case=False)
    edit_json(folder / "config_sentence_transformers.json", **settings or {})
    return folder


def write_reranker(folder, family="bert", **changes):
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return write_transformer(folder, family, "ForSequenceClassification", **labels | changes)


def write_transformer(folder, family, head, **changes):
    """What transformers alone would save. `head` is how its class ends."""
    folder.mkdir(exist_ok=True, parents=True)
    name, config = FAMILIES[family]
    config = {"model_type": family, "architectures": [name + head]} | config | changes
    edit_json(folder / "config.json", **config)
    prefix, body, top = _SHAPES.get(family, _bert_shapes)(config, head)
    shapes = body if head == "Model" else {f"{prefix}.{name}": shape for name, shape in body.items()} | top
    save_file(random_weights(shapes), folder / "model.safetensors", {"format": "pt"})
    tokenizer, named = _TOKENIZERS[family]()
    tokenizer.save(str(folder / "tokenizer.json"))
    kind = {"modernbert": "PreTrainedTokenizerFast", "qwen3": "Qwen2Tokenizer"}.get(family, f"{name}Tokenizer")
    edit_json(folder / "tokenizer_config.json", tokenizer_class=kind, model_max_length=LONGEST, **named)
    return folder


def write_modules(folder, steps):
    """The steps that follow the transformer, with their weights."""
    listed = [("Transformer", "")]
    for number, step in enumerate(steps, 1):
        name, config = (step, None) if isinstance(step, str) else step
        listed.append((name, path := f"{number}_{name}"))
        if config is not None:
            (folder / path).mkdir(exist_ok=True)
            (folder / path / "config.json").write_text(json.dumps(config))
        if shapes := _step_shapes(name, config):
            save_file(random_weights(shapes), folder / path / "model.safetensors", {"format": "pt"})
    packages = {"LogitScore": "cross_encoder.modules"}
    modules = [
        {
            "idx": number,
            "name": str(number),
            "path": path,
            "type": f"sentence_transformers.{packages.get(name, 'models')}.{name}",
        }
        for number, (name, path) in enumerate(listed)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


def _step_shapes(name, config):
    if name != "Dense":
        return _layers({"norm": (config["dimension"],)}) if name == "LayerNorm" else {}
    shape = config["out_features"], config["in_features"]
    residual = {"residual.weight": shape} if config.get("use_residual") and shape[0] != shape[1] else {}
    return _layers({"linear": shape}, config.get("bias", True)) | residual


def _layers(shapes, bias=True):
    biases = {f"{name}.bias": shape[:1] for name, shape in shapes.items() if bias}
    return {f"{name}.weight": shape for name, shape in shapes.items()} | biases


def _repeated(stem, count, shapes):
    return {f"{stem}.{layer}.{name}": shape for layer in range(count) for name, shape in shapes.items()}


_SQUARE, _NORM, _UP, _DOWN = (WIDTH, WIDTH), (WIDTH,), (_INNER, WIDTH), (WIDTH, _INNER)


def _tables(config, **others):
    rows = {"word": config["vocab_size"], "position": config["max_position_embeddings"]} | others
    tables = {f"embeddings.{name}_embeddings.weight": (count, WIDTH) for name, count in rows.items()}
    return tables | _layers({"embeddings.LayerNorm": _NORM})


def _bert_shapes(config, head):
    family, labels = config["model_type"], len(config.get("id2label", ()))
    if family == "mpnet":
        layer = {f"attention.attn.{name}": _SQUARE for name in "qkvo"} | {"attention.LayerNorm": _NORM}
        body = _tables(config) | {"encoder.relative_attention_bias.weight": (32, _HEADS)}
    else:
        layer = {f"attention.{name}": _SQUARE for name in ("self.query", "self.key", "self.value", "output.dense")}
        layer["attention.output.LayerNorm"] = _NORM
        body = _tables(config, token_type=config.get("type_vocab_size", 2))
    layer |= {"intermediate.dense": _UP, "output.dense": _DOWN, "output.LayerNorm": _NORM}
    body |= _repeated("encoder.layer", config["num_hidden_layers"], _layers(layer))
    if family == "bert" or head == "Model":
        body |= _layers({"pooler.dense": _SQUARE})
    if family == "bert":
        return family, body, _layers({"classifier": (labels, WIDTH)})
    top = _layers({"classifier.dense": _SQUARE, "classifier.out_proj": (labels, WIDTH)})
    return "mpnet" if family == "mpnet" else "roberta", body, top


def _distilbert_shapes(config, head):
    layer = {f"attention.{name}_lin": _SQUARE for name in ("q", "k", "v", "out")} | {"sa_layer_norm": _NORM}
    layer |= {"ffn.lin1": _UP, "ffn.lin2": _DOWN, "output_layer_norm": _NORM}
    body = _tables(config) | _repeated("transformer.layer", config["n_layers"], _layers(layer))
    top = _layers({"pre_classifier": _SQUARE, "classifier": (len(config.get("id2label", ())), WIDTH)})
    return "distilbert", body, top


def _modernbert_shapes(config, head):
    def norms(*names):
        return _layers(dict.fromkeys(names, _NORM), config.get("norm_bias"))

    layer = _layers({"attn.Wqkv": (3 * WIDTH, WIDTH), "attn.Wo": _SQUARE}, config.get("attention_bias"))
    layer |= _layers({"mlp.Wi": (2 * _INNER, WIDTH), "mlp.Wo": _DOWN}, config.get("mlp_bias"))
    body = _repeated("layers", config["num_hidden_layers"], layer | norms("attn_norm", "mlp_norm"))
    body = {name: shape for name, shape in body.items() if not name.startswith("layers.0.attn_norm")}
    body |= {"embeddings.tok_embeddings.weight": (config["vocab_size"], WIDTH)} | norms("embeddings.norm", "final_norm")
    top = _layers({"head.dense": _SQUARE}, config.get("classifier_bias")) | norms("head.norm")
    return "model", body, top | _layers({"classifier": (len(config.get("id2label", ())), WIDTH)})


def _qwen3_shapes(config, head):
    size, table = config["head_dim"], (config["vocab_size"], WIDTH)
    queries, keys = size * _HEADS, size * config["num_key_value_heads"]
    attention = {"q_proj": (queries, WIDTH), "k_proj": (keys, WIDTH), "v_proj": (keys, WIDTH)}
    attention |= {"o_proj": (WIDTH, queries), "q_norm": (size,), "k_norm": (size,)}
    layer = {f"self_attn.{name}": shape for name, shape in attention.items()}
    layer |= {"mlp.gate_proj": _UP, "mlp.up_proj": _UP, "mlp.down_proj": _DOWN}
    layer |= {"input_layernorm": _NORM, "post_attention_layernorm": _NORM}
    body = _repeated("layers", config["num_hidden_layers"], layer) | {"embed_tokens": table, "norm": _NORM}
    if head == "ForCausalLM":
        top = {} if config.get("tie_word_embeddings") else {"lm_head.weight": table}
    else:
        top = {"score.weight": (len(config.get("id2label", ())), WIDTH)}
    return "model", _layers(body, False), top


_SHAPES = {"distilbert": _distilbert_shapes, "modernbert": _modernbert_shapes, "qwen3": _qwen3_shapes}


def _finished(tokenizer, named, single, pair):
    tokenizer.add_special_tokens(list(dict.fromkeys(named.values())))
    special = [(token, tokenizer.token_to_id(token)) for token in dict.fromkeys(named.values())]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, special)
    return tokenizer, named


def _word_pieces(named):
    pieces = [*named.values(), *_WORDS, *_MARKS, *_LETTERS, *(f"##{letter}" for letter in _LETTERS)]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _byte_pairs(first=(), last=(), merges=()):
    plain = byte_tokenizer()
    pieces = [*first, *map(plain.id_to_token, range(256)), *last]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, list(merges)))
    tokenizer.pre_tokenizer, tokenizer.decoder = plain.pre_tokenizer, plain.decoder
    return tokenizer


def _like_bert(tokenizer, named=_BRACKETED):
    return _finished(tokenizer, named, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1")


def _like_roberta(tokenizer, named=_ANGLED):
    return _finished(tokenizer, named | _ENDS, "<s> $A </s>", "<s> $A </s> </s> $B </s>")


def _unigrams():
    space = "\N{LOWER ONE EIGHTH BLOCK}"
    pieces = [space, *(space + word for word in _WORDS), *_MARKS, *_LETTERS]
    scored = [*((token, 0.0) for token in _ANGLED.values()), *((piece, -3.0) for piece in pieces)]
    tokenizer = Tokenizer(models.Unigram(scored, 3))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    return _like_roberta(tokenizer)


def _modernbert_tokenizer():
    tokenizer, named = _like_bert(_byte_pairs(last=["[CLS]", "[SEP]", "[PAD]", "[UNK]", "[MASK]"]))
    return tokenizer, named | {"model_input_names": ["input_ids", "attention_mask"]}


def _qwen3_tokenizer():
    last = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "yes", "no", "ye"]
    tokenizer = _byte_pairs(last=last, merges=[("y", "e"), ("ye", "s"), ("n", "o")])
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(last[:3])
    named = {"pad_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    return _finished(tokenizer, named, "$A <|endoftext|>", "$A $B <|endoftext|>")


_MPNET = _ANGLED | {"unk_token": "[UNK]"}
_TOKENIZERS = {
    "bert": lambda: _like_bert(_word_pieces(_BRACKETED)),
    "distilbert": lambda: _like_bert(_word_pieces(_BRACKETED)),
    "roberta": lambda: _like_roberta(_byte_pairs(_ANGLED.values())),
    "xlm-roberta": _unigrams,
    "camembert": _unigrams,
    "mpnet": lambda: _like_roberta(_word_pieces(_MPNET), _MPNET),
    "modernbert": _modernbert_tokenizer,
    "qwen3": _qwen3_tokenizer,
}
