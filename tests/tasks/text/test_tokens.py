"""Choosing tokens, and turning them into text."""

import numpy as np
import pytest
from support.checkpoints import byte_tokenizer, edit_json
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tensorkiln import ModelError
from tensorkiln.tasks.text.description import Description
from tensorkiln.tasks.text.folders import open_folder
from tensorkiln.tasks.text.sampling import Sampler, Sampling
from tensorkiln.tasks.text.sections import Rules, Splitter
from tensorkiln.tasks.text.templates import ChatTemplate
from tensorkiln.tasks.text.text import TextStream, Vocabulary

DRAWS = 3000


def probabilities(logits, temperature, top_k, top_p, min_p=0):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    shares = np.exp(logits[order].astype(float) / temperature)
    shares[np.cumsum(shares) - shares >= max(top_p, 1e-9) * shares.sum()] = 0
    shares[shares < min_p * shares[0]] = 0
    return np.bincount(order, shares / shares.sum(), len(logits))


@pytest.mark.parametrize("size", [50, 2500])
@pytest.mark.parametrize(
    "settings",
    [
        *[(1, 0, 1), (0.6, 5, 1), (1, 0, 0.6), (3, 0, 0.9), (1.5, 40, 0.7), (1, 1500, 1), (1, 0, 0)],
        *[(2, 0, 1, 0.2), (2, 0, 0.3, 0.05), (1, 30, 0.99, 0.3)],
    ],
)
def test_samples_follow_their_distribution(size, settings):
    logits = np.random.default_rng(0).normal(0, 2.5, size).astype(np.float32)
    logits[[3, -1]] = -np.inf, logits.max() + 0.1
    sampling = Sampling(**dict(zip(("temperature", "top_k", "top_p", "min_p"), settings, strict=False)))
    sampler, want = Sampler(sampling, 0, []), probabilities(logits, *settings)
    got = np.bincount([sampler.choose(logits.copy()) for _ in range(DRAWS)], minlength=size) / DRAWS
    assert not got[want == 0].any()
    assert np.abs(np.cumsum((got - want)[np.argsort(logits)])).max() < 2 / np.sqrt(DRAWS)  # Kolmogorov's, at 0.1%


def test_the_penalty_covers_the_prompt_and_the_reply_once_each():
    sampler = Sampler(Sampling(repetition_penalty=2), None, [0, 0])
    assert [sampler.choose(np.float32([5, 4, 3, 1])) for _ in range(4)] == [1, 2, 0, 0]
    assert sampler.choose(np.float32([-1, -2, -2, -1.5])) == 3


@pytest.mark.parametrize(
    ("settings", "biases", "want"),
    [
        ({"presence_penalty": 1.5}, {}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.8}, {}, [0, 0, 1, 0, 1]),
        ({"presence_penalty": 2}, {0: -100, 3: 3.5}, [3, 1, 2, 3, 3]),
    ],
)
def test_biases_and_the_penalties_that_leave_the_prompt_out(settings, biases, want):
    sampler = Sampler(Sampling(**settings), None, [0, 0], biases)
    assert [sampler.choose(np.float32([5, 4, 3, 1])) for _ in want] == want


def streamed(tokenizer, tokens, preceding=(), stops=()):
    stream, splitter = TextStream(tokenizer.decode, preceding, {}), Splitter(Rules(stops=stops))
    pieces = [splitter.add(token, stream.add(token)).text for token in tokens if not splitter.is_stopped]
    return [*pieces, splitter.finish(stream.finish()).text]


@pytest.mark.parametrize("preceding", [None, ()])
def test_half_a_character_is_never_given(preceding):
    text = "né 日本🙂\ufffd!"
    assert [*filter(None, streamed(byte_tokenizer(), text.encode(), preceding))] == [*"né 日本🙂", "\ufffd!"]
    assert "".join(streamed(byte_tokenizer(), "a🙂".encode()[:-1], preceding)) == "a"


def test_text_is_held_only_while_it_may_become_a_stop():
    assert streamed(byte_tokenizer(), b"aabxabcd", stops=["abc", "zz"]) == ["", "a", "", "abx", "", "", "", ""]


def test_spaces_survive_a_tokenizer_that_strips_the_first():
    tokenizer = Tokenizer(models.BPE({"▁a": 0, "▁b": 1, "<0xC3>": 2, "<0xA9>": 3}, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert "".join(streamed(tokenizer, [0, 4, 1, 2, 3, 2, 3, 0])) == "a béé a"
    assert "".join(streamed(tokenizer, [1], preceding=[0])) == " b"


def spaced_vocabulary(folder, template, **settings):
    """As Llama 2's, it marks spaces and puts one before the text. Its token 5 is special, and takes spaces with it."""
    tokenizer = Tokenizer(models.BPE({"▁": 0, "a": 1, "<": 2, ">": 3, "$": 4}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens([AddedToken("<>", rstrip=True, normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=template, **settings)
    saved = Description.from_folder(open_folder(str(folder))).to_metadata()
    return Vocabulary(Description.from_metadata(saved, "saved"), 100)


def encoded(vocabulary, text):
    template = ChatTemplate(vocabulary._description.chat_template, vocabulary._description.special_tokens)
    return vocabulary.encode_chat(template, [{"role": "user", "content": text}])


def test_a_special_token_in_a_message_changes_nothing_around_it(tmp_path):
    vocabulary = spaced_vocabulary(tmp_path, "a<>{{ messages[0].content }}<> a")
    assert encoded(vocabulary, "aa") == [0, 1, 5, 1, 1, 5, 1]
    assert encoded(vocabulary, "a<>a") == [0, 1, 5, 1, 2, 3, 1, 5, 1]


def test_tokens_that_only_the_configuration_lists_or_names(tmp_path):
    listed = {"7": {"content": "<$>", "special": True}, "6": {"content": "<a>", "special": True}}
    template = "{{ sep_token }}{{ messages[0].content }}{{ eos_token }}<$>"
    vocabulary = spaced_vocabulary(tmp_path, template, added_tokens_decoder=listed, sep_token="<a>", eos_token="$")
    assert (encoded(vocabulary, "a"), encoded(vocabulary, "<a>")) == ([6, 1, 4, 7], [6, 2, 1, 3, 4, 7])
    assert vocabulary.stop_tokens == {4}
    with pytest.raises(ModelError, match=r"'<a>' as token 5, which tokenizer\.json contradicts"):
        spaced_vocabulary(tmp_path, template, added_tokens_decoder={"5": {"content": "<a>"}})


@pytest.mark.parametrize(("settings", "end"), [({}, 4), ({"added_tokens_decoder": {}}, 5)])
def test_the_older_file_names_the_tokens_unless_the_newer_lists_them(settings, end, tmp_path):
    edit_json(tmp_path / "special_tokens_map.json", eos_token="$")
    assert spaced_vocabulary(tmp_path, None, eos_token="<>", **settings).stop_tokens == {end}
