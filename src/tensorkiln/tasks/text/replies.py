"""One reply of a language model: how its tokens are chosen, and what its reader gets."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from tensorkiln.ir.types import Array
from tensorkiln.tasks.text.decoder import Prompt
from tensorkiln.tasks.text.sampling import Sampler, largest, log_probabilities
from tensorkiln.tasks.text.scheduler import Job, Scheduler
from tensorkiln.tasks.text.sections import Sections, Splitter, ToolCall
from tensorkiln.tasks.text.text import TextStream, Vocabulary

FinishReason = Literal["stop", "tool_calls", "length", "context"]


@dataclass(frozen=True)
class Logprob:
    """By the model's own distribution, before any temperature, penalty or grammar."""

    token: int
    bytes: bytes
    logprob: float
    top: list[Logprob] = field(default_factory=list)
    """The likeliest tokens in its place."""

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


@dataclass
class Step:
    """What one token adds to a reply."""

    token: int | None
    sections: Sections
    logprob: Logprob | None = None
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Plan:
    vocabulary: Vocabulary
    stop_tokens: list[int]
    max_tokens: int | None
    context: int
    top_logprobs: int | None
    """None where no logprobs are wanted."""
    speculates: bool
    is_paced: bool


class Generation(Job):
    def __init__(self, plan: Plan, prompt: Prompt, sampler: Sampler, stream: TextStream, splitter: Splitter) -> None:
        most = plan.context if plan.max_tokens is None else prompt.length + plan.max_tokens
        super().__init__(prompt, min(most, plan.context), speculates=plan.speculates, is_paced=plan.is_paced)
        self.plan, self._sampler, self._stream, self._splitter = plan, sampler, stream, splitter
        self.prompt_logprobs: list[Logprob] = []

    def take(self, logits: Array) -> None:
        prompt, plan, splitter = self.prompt, self.plan, self._splitter
        chances = None if plan.top_logprobs is None else log_probabilities(logits)
        if prompt.reusable + 1 < prompt.length:
            assert chances is not None
            self.prompt_logprobs.append(self._logprob(chances, prompt.tokens[prompt.reusable + 1]))
            prompt.reusable += 1
            return
        if len(prompt.tokens) == self.longest:  # only the prompt's logprobs were wanted
            self.unread.append(Step(None, Sections(), None, "length"))
            self.is_over = True
            return
        token = self._sampler.choose(logits, splitter.banned(len(logits), plan.stop_tokens))
        is_end = token in plan.stop_tokens
        step = Step(token, Sections() if is_end else splitter.add(token, self._stream.add(token)))
        step.logprob = None if chances is None or is_end else self._logprob(chances, token)
        prompt.tokens.append(token)
        prompt.reusable += 1
        if is_end or splitter.is_stopped:
            step.finish_reason = "tool_calls" if splitter.call_count else "stop"
        elif len(prompt.tokens) == self.longest:
            step.finish_reason = "length" if self.longest - prompt.length == plan.max_tokens else "context"
        if step.finish_reason and not splitter.is_stopped:
            step.sections.extend(splitter.finish(self._stream.finish()))
        self.unread.append(step)
        self.is_over = self.is_over or step.finish_reason is not None

    def _logprob(self, chances: Array, token: int) -> Logprob:
        def of(token: int) -> Logprob:
            return Logprob(token, b"".join(self.plan.vocabulary.token_bytes[token : token + 1]), chances.item(token))

        count = self.plan.top_logprobs
        return replace(of(token), top=list(map(of, largest(chances, count).tolist())) if count else [])


class Reply:
    """Iterating computes it, and gives its answer in pieces of whole characters. The attributes hold what has come."""

    def __init__(self, job: Generation, scheduler: Scheduler, siblings: list[Generation]) -> None:
        """The `siblings` are the jobs that start together, with its own."""
        self._job, self._scheduler, self._siblings = job, scheduler, siblings
        self._give_up = weakref.finalize(self, setattr, job, "is_over", True)
        self.prompt, self.prompt_tokens = job.prompt.tokens[: job.prompt.length], job.prompt.length
        """Its tokens, and their count."""
        self.text, self.reasoning = "", ""
        self.tool_calls: list[ToolCall] = []
        self.tokens: list[int] = []
        """With the one that ended the reply."""
        self.logprobs: list[Logprob] = []
        """Of the tokens before that one."""
        self.prompt_logprobs = job.prompt_logprobs
        """Of the prompt's tokens but the first."""
        self.finish_reason: FinishReason | None = None
        """ "length" after `max_tokens`, and "context" when that is full. None until the reply is complete."""

    def __iter__(self) -> Reply:
        return self

    def __next__(self) -> str:
        for step in self.steps():
            if step.sections.text:
                return step.sections.text
        raise StopIteration

    def steps(self, *, waits: bool = True) -> Iterator[Step]:
        """Token by token. Unless it `waits`, it gives only those that `LanguageModel.advance` has computed."""
        job = self._job
        if siblings := self._siblings.copy():
            self._scheduler.submit(siblings)
            self._siblings.clear()
        while self._give_up.alive and (job.unread or waits):
            if job.is_over and not job.unread:  # Ctrl-C came while its last step was being read
                self.close()
            elif not job.unread:
                self._scheduler.advance(unless=lambda: job.unread or job.is_over)
            elif isinstance(step := job.unread.popleft(), BaseException):
                self.close()
                raise step
            else:
                self._add(step)
                if step.finish_reason == "context" and waits:
                    message = f"the reply is cut short: the context of {job.plan.context} tokens is full"
                    warnings.warn(message, stacklevel=3)
                yield step

    def _add(self, step: Step) -> None:
        self.text += step.sections.text
        self.reasoning += step.sections.reasoning
        self.tokens += [] if step.token is None else [step.token]
        self.logprobs += [step.logprob] if step.logprob else []
        for number, part in step.sections.calls:
            if number == len(self.tool_calls):
                self.tool_calls.append(ToolCall(part.id, part.name))
            self.tool_calls[number].arguments += part.arguments
        if step.finish_reason:
            self.finish_reason = step.finish_reason
            self.close()

    def close(self) -> None:
        """Gives up the rest."""
        self._give_up()

    @property
    def message(self) -> dict[str, object]:
        """As the next prompt of a conversation takes it."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        content = None if calls and not self.text else self.text
        return {"role": "assistant", "content": content, **{name: item for name, item in more.items() if item}}

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's were still in the cache."""
        return self._job.cached_tokens

    @property
    def prompt_seconds(self) -> float:
        """The time of the passes until the first token."""
        return self._job.prompt_seconds

    @property
    def decode_seconds(self) -> float:
        """The time of the later passes, without what the caller did between them."""
        return self._job.decode_seconds
