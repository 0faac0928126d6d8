"""A loaded language model."""

from __future__ import annotations

import bisect
import functools
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorkiln.backends import Backend
from tensorkiln.errors import InputError, ModelError
from tensorkiln.model.variants import Variants
from tensorkiln.system.limits import machine_memory
from tensorkiln.system.pages import release_compiler_memory
from tensorkiln.tasks.opened import Opened
from tensorkiln.tasks.text import ContextError, ports
from tensorkiln.tasks.text.conversations import Conversations
from tensorkiln.tasks.text.decoder import MOST_KEPT, Decoder, Prompt, compile_decoder
from tensorkiln.tasks.text.dense_decoder import DenseDecoder
from tensorkiln.tasks.text.description import Description
from tensorkiln.tasks.text.grammars import Matchers, read_response_format, write_grammar
from tensorkiln.tasks.text.paged_decoder import PagedDecoder
from tensorkiln.tasks.text.replies import Generation, Plan, Reply
from tensorkiln.tasks.text.sampling import Sampler, Sampling, check_count, read_biases, seed_for
from tensorkiln.tasks.text.scheduler import Scheduler
from tensorkiln.tasks.text.sections import END_THINK, THINK, Rules, Splitter
from tensorkiln.tasks.text.text import Messages, Vocabulary
from tensorkiln.tasks.text.tools import Tools, read_tools

_SMALLEST_DEFAULT_CACHE = 64 << 20
_MOST_CHOICES, _MOST_TOP_LOGPROBS = 128, 20
_LAST_TOKENS = 16  # of a prompt: enough to spell the end of reasoning
_MOST_STOP_TEXTS = 1024  # looking for them delays every reply in the pass


class LanguageModel:
    """`tensorkiln.load_language_model` makes one. Any number of replies may be under way at once, on any threads."""

    def __init__(
        self,
        opened: Opened[Description],
        backend: Backend,
        context: int | None,
        kv_cache_bytes: int | None,
        contexts: int = 1,
    ) -> None:
        """By default the KV cache holds so many `contexts`."""
        self._opened, longest = opened, opened.description.context
        if context is not None:
            check_count("context", context, 2)
            if longest and context > longest:
                raise InputError(f"context is {context}, but the model allows at most {longest} tokens")
        if kv_cache_bytes is not None:
            check_count("kv_cache_bytes", kv_cache_bytes, 1)
        if not (longest := context or longest):
            raise ModelError("the model's configuration does not say how long its context is: give `context`")
        self.has_chat_template = bool(opened.description.chat_template)
        self._model = compile_decoder(opened, backend)
        self._is_paged = any(port.name == ports.WANTED for port in self._model.inputs)
        self._room = self._tokens_in_cache(longest, kv_cache_bytes, contexts, is_exact=context is not None)
        self.context: int = min(longest, self._room)
        """The most tokens that a prompt and its reply may have together."""
        self._vocabulary = Vocabulary(opened.description, self.context, opened.description.stop_tokens)
        self._conversations = Conversations(opened.description, self._vocabulary)
        self._scheduler = Scheduler(
            functools.partial(_make_decoder, self._model, self._is_paged, self.context, self._room)
        )
        release_compiler_memory()  # and what parsing the tokenizer has freed

    def _tokens_in_cache(self, context: int, budget: int | None, contexts: int, *, is_exact: bool) -> int:
        bytes_for = functools.partial((PagedDecoder if self._is_paged else DenseDecoder).bytes_for, self._model)
        if budget is None:
            one = bytes_for(context) if is_exact else min(bytes_for(context), machine_memory() // 2)
            budget = max(one, min(bytes_for(contexts * context), machine_memory() // 4), _SMALLEST_DEFAULT_CACHE)
        tokens = bisect.bisect_right(range(2 * MOST_KEPT * context + 1), budget, key=bytes_for) - 1
        if tokens < (least := context if is_exact else 2):
            raise InputError(f"kv_cache_bytes is {budget}: a context of {least} tokens needs {bytes_for(least)}")
        return tokens

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one .kiln file with the weights, the tokenizer, the chat template and the settings for sampling."""
        self._opened.save(path)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of some tokens, with the names of special ones."""
        return self._vocabulary.decode_all(tokens)

    def advance(self) -> None:
        """Runs one pass for the replies under way, for a caller that reads them by `Reply.steps(waits=False)`."""
        self._scheduler.advance()

    def generate(
        self,
        prompt: str | Messages | Sequence[int],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[Any, float] | None = None,
        seed: int | None = None,
        stop: str | Sequence[str | int] = (),
        n: int | None = None,
        logprobs: bool = False,
        top_logprobs: int | None = None,
        prompt_logprobs: bool = False,
        response_format: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        raw: bool = False,
        whole_messages: bool = False,
        speculate: bool = True,
    ) -> Any:
        """A `Reply`, which iterates over the pieces of its answer. What is still in the KV cache is not computed again.

        Args:
            prompt: what the user says, or a conversation: a list of {"role": ..., "content": ...}.
            max_tokens: by default, the reply goes on until the model ends it or the context is full.
            temperature: 0 always takes the likeliest token. The default is the model's, as for the next four; for a
                model that does not sample, it is 1 if `top_k`, `top_p` or `min_p` is given.
            top_k: sample among this many of the likeliest tokens; 0 for all.
            top_p: sample among the fewest likeliest tokens that have this share of the probability.
            min_p: sample among the tokens that are at least this many times as likely as the likeliest.
            repetition_penalty: above 1, makes the tokens of the prompt and the reply so far less likely.
            presence_penalty, frequency_penalty: taken from the logit of each token of the reply so far: once, and for
                each time that it came.
            logit_bias: added to the logits of tokens, by their numbers. -100 bans one.
            seed: makes sampling repeatable.
            stop: strings, or the numbers of tokens, that end the reply beside the model's own. They are left out.
            n: return a list of so many replies, which share their prompt and their passes.
            logprobs, top_logprobs: fill `Reply.logprobs`, with so many of the likeliest tokens in each place.
            prompt_logprobs: fill `Reply.prompt_logprobs` too. `max_tokens` may then be 0.
            response_format, tools, tool_choice, parallel_tool_calls: as in OpenAI's interface.
            chat_template_kwargs: more variables for the chat template, such as {"enable_thinking": False}.
            raw: continue the prompt as it is, without the chat template. So does any model that has none. The prompt
                may then be the numbers of tokens.
            whole_messages: reuse another text only up to the end of a whole message. Where prompts come from several
                people, the time taken would otherwise tell one how much of another's they have guessed.
            speculate: guess the next tokens from the text so far, and check them in one pass. The reply is the same.
        """
        vocabulary = self._vocabulary
        sampling = self._sampling(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
        )
        biases = None if logit_bias is None else read_biases(logit_bias, min(vocabulary.size, self._logit_count))
        if max_tokens is not None:
            check_count("max_tokens", max_tokens, 0 if prompt_logprobs else 1)
        check_count("n", count := 1 if n is None else n, 1, _MOST_CHOICES)
        check_count("top_logprobs", top := 0 if top_logprobs is None else top_logprobs, 0, _MOST_TOP_LOGPROBS)
        if seed is not None and not isinstance(seed, numbers.Integral):
            raise InputError(f"seed is {seed!r:.80}: it must be an integer")
        stop_texts, stop_tokens = self._stops(stop)
        schema = read_response_format(response_format)
        usable = read_tools(tools, tool_choice, is_parallel=parallel_tool_calls)
        is_raw = raw or (isinstance(prompt, str) and not self.has_chat_template)
        if is_raw and (usable or chat_template_kwargs):
            raise InputError("tools and chat_template_kwargs need the chat template, which a raw prompt does not use")
        tokens = self._encode(prompt, usable, chat_template_kwargs, is_raw=is_raw)
        rules = Rules(stops=stop_texts) if is_raw else replace(self._reasoning_rules(tokens), stops=stop_texts)
        if schema is not None or usable:
            rules = self._constrained(rules, schema, usable)
        listed = top if logprobs or prompt_logprobs or top else None
        plan = Plan(vocabulary, stop_tokens, max_tokens, self.context, listed, speculate, is_paced=count == 1)
        boundaries = frozenset(vocabulary.special_tokens.values()) if whole_messages else None
        markers = self._markers if rules.matcher or rules.start != "answer" else ()
        jobs = [
            Generation(
                plan,
                Prompt(list(tokens), len(tokens), boundaries, 0 if prompt_logprobs else len(tokens) - 1),
                Sampler(sampling, seed_for(seed, choice), tokens, biases),
                vocabulary.stream(tokens if is_raw else (), markers),
                Splitter(rules),
            )
            for choice in range(count)
        ]
        replies = [Reply(job, self._scheduler, jobs) for job in jobs]
        return replies[0] if n is None else replies

    @functools.cached_property
    def _logit_count(self) -> int:
        *_, count = self._model.outputs[0].shape or ("",)
        return count if isinstance(count, int) else self._vocabulary.size

    def _sampling(self, **asked: Any) -> Sampling:
        defaults, given = self._opened.description.sampling, {name: x for name, x in asked.items() if x is not None}
        narrows = not defaults.temperature and (given.keys() & {"top_k", "top_p"} or given.get("min_p"))
        return replace(replace(defaults, temperature=1.0) if narrows else defaults, **given)

    def _stops(self, stop: str | Sequence[str | int]) -> tuple[list[str], list[int]]:
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(item, str | int) and item != "" for item in stops):
            raise InputError(f"stop is {stop!r:.200}: it takes strings that are not empty, and the numbers of tokens")
        ends = [self._vocabulary.special_tokens.get(item, item) if isinstance(item, str) else item for item in stops]
        tokens = self._vocabulary.stop_tokens.union(end for end in ends if isinstance(end, int))
        if len(texts := [end for end in ends if isinstance(end, str)]) > _MOST_STOP_TEXTS:
            raise InputError(f"stop has {len(texts)} strings, where {_MOST_STOP_TEXTS} is the most")
        return texts, [end for end in tokens if 0 <= end < self._logit_count]

    def _encode(
        self, prompt: Any, tools: Tools | None, variables: Mapping[str, Any] | None, *, is_raw: bool
    ) -> list[int]:
        if not is_raw:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            tokens = self._conversations.encode(messages, tools, variables)
        elif isinstance(prompt, str):
            tokens = self._vocabulary.encode(prompt)
        elif isinstance(prompt, Sequence) and all(isinstance(token, numbers.Integral) for token in prompt):
            tokens = list(map(int, prompt))
        else:
            raise InputError("a raw prompt is a string, or the numbers of tokens: messages need the chat template")
        if not tokens:
            raise InputError("the prompt is empty: there is nothing to continue")
        if len(tokens) >= self.context:
            raise ContextError(f"the prompt has {len(tokens)} tokens: a context of {self.context} has no room to reply")
        if outside := [token for token in (min(tokens), max(tokens)) if not 0 <= token < self._logit_count]:
            raise InputError(f"the prompt has the token {outside[0]}: the model's are below {self._logit_count}")
        return tokens

    @functools.cached_property
    def _markers(self) -> list[str]:
        """The texts that divide a reply, each of which may be a special token."""
        form = self._conversations.call_form
        return [THINK, END_THINK, form.opener, form.tail.strip()]

    @functools.cached_property
    def _matchers(self) -> Matchers:
        return Matchers(self._vocabulary, self._markers)

    def _reasoning_rules(self, prompt: list[int]) -> Rules:
        """Some models have a token for reasoning and never learnt to end it, so a grammar goes by the template."""
        token = self._vocabulary.token_named(THINK)
        is_in_template = any(mark in (self._opened.description.chat_template or "") for mark in (THINK, END_THINK))
        end = self._vocabulary.decode_all(prompt[-_LAST_TOKENS:]).rstrip()
        if (token is None and not is_in_template) or end.endswith(END_THINK):
            return Rules()
        return Rules("reasoning" if end.endswith(THINK) else "may reason", token if is_in_template else None)

    def _constrained(self, rules: Rules, schema: Mapping[str, Any] | None, tools: Tools | None) -> Rules:
        form, is_bound = self._conversations.call_form, schema is not None or bool(tools and tools.is_required)
        after_reasoning = is_bound and (rules.start == "reasoning" or rules.think_token is not None)
        return replace(
            rules,
            openers=form.openers(tools.callable) if tools else (),
            opens_anywhere=bool(form.opener) and not is_bound,
            matcher=self._matchers.compile(write_grammar(schema, tools, form, after_reasoning=after_reasoning)),
            is_bound=is_bound,
        )


def _make_decoder(model: Variants, is_paged: bool, context: int, room: int) -> Decoder[Any]:
    return PagedDecoder(model, room) if is_paged else DenseDecoder(model, context, room)
