"""GGUF files with the keys that llama.cpp's converter writes."""

import struct

import numpy as np
import pytest
from support.families import CONVERTIBLE, answers, assert_answers, sample
from support.gguf_files import Tensor, as_tensor, family_parts, gguf_bytes
from support.hub import OLD, stand_in_hub
from support.paths import SHARED

import tensorkiln
from tensorkiln import ModelError, UnsupportedError, load_language_model
from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.formats.source import Source
from tensorkiln.ir.graph import Graph
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import FLOAT32, INT64, UnknownType
from tensorkiln.model.saving import save_program
from tensorkiln.tasks.text.gguf.file import GgufFile
from tensorkiln.tasks.text.gguf.tokenizer import read_description
from tensorkiln.tasks.text.text import Vocabulary

gguf = pytest.importorskip("gguf")

BLOCK_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")
READ_TYPES = (*BLOCK_TYPES, "Q8_1", "F32", "F16", "BF16")
NORM = "output_norm.weight"


@pytest.fixture
def load(tmp_path):
    def load(data, *weights, backend="reference"):
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf").write_bytes(data)
        return load_language_model(path, *weights, backend=backend)

    return load


def changed(case, keys=(), tensors=(), offsets=None):
    own_keys, own_tensors = family_parts(case)
    kept = {name: tensor for name, tensor in (own_tensors | dict(tensors)).items() if tensor}
    return gguf_bytes(own_keys | dict(keys), kept, offsets)


@pytest.mark.parametrize("case", CONVERTIBLE)
def test_a_file_gives_the_answers_of_transformers(case, load):
    assert_answers(load(changed(case)), sample(case))


@pytest.mark.parametrize("case", ["llama, biases", "qwen3_moe"])
def test_blocks_differ_from_floats_by_their_rounding(case, load):
    """The median, since a token may go to another expert. A wrong row would cost as much as the spread."""
    want, data = answers(load(changed(case)))["prompt"], gguf_bytes(*family_parts(case, "Q8_0"))
    plain, compiled = (answers(load(data, backend=backend))["prompt"] for backend in ("reference", "cpu"))
    assert 0 < np.median(np.abs(np.subtract(plain, want))) < 0.05 * np.std(want)
    assert np.median(np.abs(np.subtract(compiled, plain))) < 0.01 * np.std(want)


def test_only_floats_are_rounded_and_a_saved_file_is_complete(load, tmp_path):
    blocks = gguf_bytes(*family_parts("llama", "Q4_0"))
    with pytest.raises(UnsupportedError, match="keeps the weights that it has"):
        load(blocks, "int8")
    for model in (load(blocks), load(gguf_bytes(*family_parts("llama", "F16")), "int8")):
        model.save(path := tmp_path / f"{id(model)}.kiln")
        replies = [
            each.generate("hi", max_tokens=3) for each in (model, load_language_model(path, backend="reference"))
        ]
        assert list(replies[0]) == list(replies[1]) and replies[0].tokens == replies[1].tokens


def split_parts():
    keys, tensors = family_parts("llama")
    return {
        f"m-{number + 1:05}-of-00003.gguf": gguf_bytes(
            ({} if number else keys) | {"split.no": number, "split.count": 3}, dict(list(tensors.items())[number::3])
        )
        for number in range(3)
    }


def test_any_part_of_a_split_file_stands_for_all(tmp_path):
    for name, data in (parts := split_parts()).items():
        (tmp_path / name).write_bytes(data)
    first, second, third = (tmp_path / name for name in parts)
    assert_answers(load_language_model(second, backend="reference"), sample("llama"))
    with pytest.raises(ModelError, match="its name does not end as theirs do"):
        load_language_model(third.rename(tmp_path / "m.gguf"))
    with pytest.raises(ModelError, match=f"cannot read .*{third.name}"):
        load_language_model(first)
    third.write_bytes(parts[second.name])
    with pytest.raises(ModelError, match="not numbered as they are named"):
        load_language_model(first)


def test_a_split_file_on_the_hub(tmp_path, monkeypatch):
    with stand_in_hub({OLD: {f"q/{name}": data for name, data in split_parts().items()}}, tmp_path, monkeypatch):
        model = load_language_model("hf://owner/repo/q/m-00001-of-00003.gguf", backend="reference")
        assert_answers(model, sample("llama"))
        with pytest.raises(ModelError, match="A GGUF file is named in full"):
            load_language_model("hf://owner/repo")


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("mistral", {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 3.0}),
        ("llama", {"tensor_data_layout": "Meta AI original pth", "expert_count": 0, "rope.scaling.type": "none"}),
        ("qwen2", {"use_parallel_residual": True, "rope.scaling.finetuned": True, "rope.scaling.attn_factor": 1.0}),
    ],
)
def test_the_keys_of_older_converters(case, keys, load):
    prefix = sample(case)["keys"]["general.architecture"]
    assert_answers(load(changed(case, {f"{prefix}.{name}": keys[name] for name in keys})), sample(case))


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"general.architecture": "mamba"}, UnsupportedError, "architecture 'mamba'"),
        ({"general.type": "adapter"}, UnsupportedError, "no model, but of the type 'adapter'"),
        ({"llama.expert_count": 8}, UnsupportedError, "llama.expert_count = 8"),
        ({"llama.attention.causal": False}, UnsupportedError, "attention.causal"),
        ({"llama.attention.sliding_window": 8}, UnsupportedError, "sliding_window"),
        ({"llama.attention.max_alibi_bias": 8.0}, UnsupportedError, "max_alibi_bias"),
        ({"llama.attention.head_count_kv": [2, 1]}, UnsupportedError, "differs between layers"),
        ({"llama.attention.value_length": 4}, UnsupportedError, "value_length"),
        ({"llama.rope.scaling.attn_factor": 2.0}, UnsupportedError, "attn_factor"),
        ({"llama.rope.scaling.type": "spiral"}, UnsupportedError, "'spiral'"),
        ({"llama.rope.dimension_count": 4}, UnsupportedError, "part of each head"),
        ({"llama.novelty": 1}, UnsupportedError, "llama.novelty"),
        ({"llama.block_count": None}, ModelError, "lacks 'llama.block_count'"),
        ({"llama.block_count": 2**40}, ModelError, "<= 4096"),
        ({"tokenizer.ggml.model": "bert"}, UnsupportedError, "tokenizer 'bert'"),
        ({"tokenizer.ggml.pre": "falcon"}, UnsupportedError, "pre-tokenizer 'falcon'"),
        ({"tokenizer.ggml.pre": None}, UnsupportedError, "pre-tokenizer 'default'"),
        ({"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a" * 10**6]}, UnsupportedError, "1000000 char"),
        ({"general.alignment": 0}, ModelError, "general.alignment"),
        ({"split.count": 2.0}, ModelError, "one of 2.0 parts"),
    ],
)
def test_a_key_is_refused_by_name(keys, error, message, load):
    with pytest.raises(error, match=message):
        load(changed("llama", keys))


def test_damage_is_named(load):
    whole, (_, tensors) = changed("llama"), family_parts("llama")
    aliases = {f"copy.{number}": Tensor((258, 32), 0, b"") for number in range(9)}
    for data, error, message in [
        (b"", ModelError, "empty|not a GGUF file"),
        (whole[:200], ModelError, "damaged or cut short"),
        (whole[:-200], ModelError, "cut short: it ends within the tensor"),
        (b"GGUF" + struct.pack("<I", 1) + whole[8:], UnsupportedError, "of version 1"),
        (b"GGUF" + struct.pack(">I", 3) + whole[8:], UnsupportedError, "big-endian"),
        (whole[:8] + struct.pack("<Q", 2**60) + whole[16:], ModelError, "counts .* tensors"),
        (changed("llama", (), {NORM: None}), ModelError, f"lacks the tensor {NORM}"),
        (changed("llama", (), {"output.bias": tensors[NORM]}), UnsupportedError, "no place: output.bias"),
        (changed("llama", (), {NORM: Tensor((2**40, 2**40), 0, b"")}), ModelError, "ends within the tensor"),
        (changed("llama", (), {NORM: Tensor((31,), 2, bytes(18))}), ModelError, "no whole Q4_0 blocks"),
        (changed("llama", offsets={NORM: 1}), ModelError, "not aligned"),
        (changed("llama", (), aliases, dict.fromkeys(aliases, 0)), ModelError, "tensors overlap"),
    ]:
        with pytest.raises(error, match=message):
            load(data)
    with pytest.raises(UnsupportedError, match="`load_language_model`"):
        tensorkiln.load(whole)


def test_other_types_are_refused_by_name(load):
    keys, tensors = family_parts("llama")
    for kind in gguf.GGMLQuantizationType:
        if kind.name not in READ_TYPES:
            with pytest.raises(UnsupportedError, match=f"{NORM} is of type {kind.name};"):
                load(gguf_bytes(keys, tensors | {NORM: tensors[NORM]._replace(type=kind.value)}))


def read_back(tensor):
    return GgufFile(Source(gguf_bytes({}, {"x": tensor}))).tensors["x"].stored()


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
def test_floats_are_those_of_the_gguf_package(name):
    tensor = as_tensor(np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32), name)
    want = gguf.dequantize(np.frombuffer(tensor.data, np.uint8).reshape(3, -1), gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(read_back(tensor).floats(), want)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_blocks_are_those_of_the_gguf_package_exactly(name, tmp_path):
    """Of random bytes, as NumPy decodes them and as compiled code does."""
    elements, size = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType[name]]
    payload = np.random.default_rng(0).integers(0, 256, (40, 512 // elements * size), np.uint8)
    with np.errstate(invalid="ignore"):
        want, stored = gguf.dequantize(payload, kind), read_back(Tensor((40, 512), kind.value, payload.tobytes()))
        np.testing.assert_array_equal(stored.floats(), want)
    with NativeBuilder(graph := Graph()).active() as build:
        rows = graph.add_input(UnknownType(), "rows")
        graph.set_outputs([build("ggml_gather", stored.array, rows, format=stored.format, extent=512)])
    program = Program(graph, [Port("rows", INT64, (40,))], [Port("weights", FLOAT32, (40, 512))], {}, {})
    save_program(program, tmp_path / "gather.kiln")
    got = tensorkiln.load(tmp_path / "gather.kiln").run({"rows": np.arange(40)[::-1]})["weights"]
    np.testing.assert_array_equal(got, want[::-1])


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_a_published_vocabulary_gives_its_tokens(name):
    if not (path := SHARED / f"zoo/vocabularies/ggml-vocab-{name}.gguf").exists():
        pytest.skip(f"{path} is missing")
    vocabulary = Vocabulary(read_description(GgufFile(Source(path)).metadata), 1000)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, path.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        assert vocabulary.encode_part(text) == (tokens := list(map(int, line.split())))
        assert vocabulary.decode_all(tokens) == text
