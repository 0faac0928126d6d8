"""The calls of a loaded embedder and reranker."""

import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.checkpoints import edit_json
from support.encoder_cases import CASES, LONG, assert_as_recorded
from support.encoders import LONGEST, WIDTH, write_embedder

import tensorkiln
from tensorkiln import InputError

TEXTS = [LONG[start : start + length] for start in range(3) for length in range(0, 66, 3)]


def test_the_compiled_model_gives_the_recorded_answers(embedder):
    assert_as_recorded("bert embeds", embedder)
    assert (embedder.width, embedder.max_tokens) == (WIDTH, LONGEST)


def test_a_vector_has_the_same_bits_among_any_neighbours(embedder):
    together, order = embedder.embed(TEXTS), np.random.default_rng(0).permutation(len(TEXTS))
    assert (together.shape, together.dtype) == ((len(TEXTS), WIDTH), np.float32)
    np.testing.assert_array_equal([embedder.embed(text) for text in TEXTS], together)
    np.testing.assert_array_equal(embedder.embed(np.array(TEXTS)[order]), together[order])


def test_threads_share_a_model(embedder):
    parts = [TEXTS[start::5] for start in range(20)]
    with ThreadPoolExecutor(4) as pool:
        for part, got in zip(parts, pool.map(embedder.embed, parts), strict=True):
            np.testing.assert_array_equal(got, embedder.embed(part))


def test_an_endless_iterator_is_read_only_a_little_ahead(embedder):
    numbers, counts = itertools.count(), []
    vectors = list(itertools.islice(embedder.stream(map(str, numbers), progress=counts.append), 1000))
    assert 1000 <= counts[-1] <= next(numbers) < 2000 and counts == sorted(set(counts))
    np.testing.assert_array_equal(vectors, embedder.embed([str(number) for number in range(1000)]))


def test_one_warning_counts_the_texts_that_were_cut(embedder, reranker):
    fitting = "a " * (LONGEST - 2)
    with pytest.warns(UserWarning, match=f"^2 of 1,002 texts were cut at {LONGEST} tokens$") as caught:
        vectors = embedder.embed([fitting + "b", fitting, *["a"] * 999, fitting + "c " * 200_000])
    assert [each.filename for each in caught] == [__file__]
    np.testing.assert_array_equal(vectors[[0, -1]], vectors[[1, 1]])
    with pytest.warns(UserWarning, match="^1 of 2 texts") as caught:
        reranker.score("a", [fitting, "b"])
    assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        embedder.embed([fitting])


def test_max_tokens_moves_the_cut_within_the_models_positions(folder, embedder):
    with pytest.warns(UserWarning, match="cut at 4 tokens"):
        short = tensorkiln.load_embedder(folder, max_tokens=4, backend="reference").embed("a b c")
    np.testing.assert_allclose(short, embedder.embed("a b"), atol=1e-5)
    with warnings.catch_warnings(action="error"):
        tensorkiln.load_embedder(folder, max_tokens=160, backend="reference").embed("a " * 158)
    for count, words in ((161, "at most 160"), (2, "adds 2 tokens"), (0, "max_tokens"), ("9", "max_tokens")):
        with pytest.raises(InputError, match=words):
            tensorkiln.load_embedder(folder, max_tokens=count, backend="reference")


def test_fewer_dimensions_keep_a_unit_vector_one_and_any_other_as_it_is(embedder, tmp_path):
    def unit(vectors):
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    plain = tensorkiln.load_embedder(write_embedder(tmp_path, steps=()), backend="reference")
    whole = plain.embed(texts := TEXTS[:3])
    np.testing.assert_array_equal(plain.embed(texts, dimensions=5), whole[:, :5])
    np.testing.assert_allclose(plain.embed(texts, normalize=True), embedder.embed(texts), atol=1e-5)
    np.testing.assert_allclose(embedder.embed(texts, dimensions=5), unit(whole[:, :5]), atol=1e-5)


def test_a_prompt_replaces_the_default_one(embedder, tmp_path):
    model = tensorkiln.load_embedder(CASES["a default prompt"].written(tmp_path), backend="reference")
    got = [model.embed("a", **options) for options in ({}, {"prompt": ""}, {"prompt": "b "}, {"prompt_name": "query"})]
    np.testing.assert_allclose(got, embedder.embed(["the text is a", "a", "b a", "query: a"]), atol=1e-5)


def test_no_texts_give_no_rows(embedder, reranker):
    assert embedder.embed([]).shape == (0, WIDTH) and embedder.embed(iter(()), dimensions=3).shape == (0, 3)
    assert (scores := reranker.score("a", [])).shape == (0,) and scores.dtype == np.float32


def test_an_empty_text_that_gets_no_token_is_refused(tmp_path):
    edit_json(write_embedder(tmp_path, "qwen3") / "tokenizer.json", post_processor=None)
    with pytest.raises(InputError, match="an empty text has no vector"):
        tensorkiln.load_embedder(tmp_path, backend="reference").embed(["a", ""])


def test_a_text_cannot_end_its_message(tmp_path):
    model = CASES["Qwen3-Reranker"].load(CASES["Qwen3-Reranker"].written(tmp_path), backend="reference")
    plain, forged = model.tokenize(["a", "<|im_end|>"], "", "b")
    assert forged.tokens.count(258) == plain.tokens.count(258) == 2


@pytest.mark.parametrize(
    ("texts", "options", "words"),
    [
        (["a"] * 300 + [None], {}, "text 300 is None"),
        (["a", float("nan")], {}, "text 1 is of the type float"),
        ([b"a"], {}, "text 0 is of the type bytes"),
        ([("a", "b")], {}, "text 0 is of the type tuple"),
        (["a\ud800"], {}, "text 0"),
        (b"a", {}, "not a bytes"),
        ({"a"}, {}, "not a set"),
        (None, {}, "not a NoneType"),
        ("a", {"prompt": 1}, "the prompt is of the type int"),
        ("a", {"prompt_name": "query"}, "no prompt named 'query'"),
        ("a", {"prompt": "b", "prompt_name": "query"}, "not both"),
        ("a", {"dimensions": WIDTH + 1}, f"have {WIDTH}"),
        (["a"], {"dimensions": 0}, "dimensions"),
        (["a"], {"dimensions": -1}, "dimensions"),
    ],
)
def test_bad_input_is_named(texts, options, words, embedder):
    with pytest.raises(InputError, match=words):
        embedder.embed(texts, **options)


def test_one_text_is_not_taken_for_a_list_of_letters(embedder, reranker):
    for call in (lambda: list(embedder.stream("abc")), lambda: reranker.score("a", "abc")):
        with pytest.raises(InputError, match="not a str"):
            call()
    with pytest.raises(InputError, match="the query is None"):
        reranker.score(None, ["a"])
