"""Runs Whisper's two halves over one set of keys and values."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorkiln.backends import Backend, BoundRun
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import INT64, Array
from tensorkiln.model.state import State
from tensorkiln.model.variants import Variants
from tensorkiln.system.deadlines import Deadline
from tensorkiln.system.pages import commit_pages, reserve_pages
from tensorkiln.tasks.opened import Opened
from tensorkiln.tasks.speech import ports
from tensorkiln.tasks.speech.description import Description


def compile_halves(opened: Opened[Description], backend: Backend) -> tuple[Variants, Variants]:
    def compiled(half: str) -> Variants:
        def fit(program: Program) -> Program:
            from tensorkiln.tasks.speech import whisper  # imports the compiler

            return (whisper.listening_half if half == "listening" else whisper.writing_half)(program)

        return opened.compile(backend, half, fit)

    return compiled("listening"), compiled("writing")


def fixed_shape(port: Port) -> list[int]:
    """An open size is 1."""
    return [size if isinstance(size, int) else 1 for size in port.shape or ()]


class Session:
    """For one window at a time."""

    def __init__(self, listening: Variants, writing: Variants) -> None:
        self._listening, self._writing, self._state = listening, writing, State(b"")
        self._arrays = {port.name: _zeros(port) for port in dict.fromkeys((*listening.inputs, *writing.inputs))}
        self._step: BoundRun | None = writing.bind([self._arrays[port.name] for port in writing.inputs])

    def listen(self, samples: Array, deadline: Deadline | None) -> None:
        """Silence fills the window."""
        [window] = self._arrays[ports.SAMPLES]
        window[: len(samples)], window[len(samples) :] = samples, 0
        self._run(self._listening, self._arrays, deadline)

    def logits(self, tokens: Sequence[int], start: int, deadline: Deadline | None) -> Array:
        """Of what follows the tokens, which replace those from `start` on. The next call may overwrite them."""
        if self._step and len(tokens) == 1:
            self._arrays[ports.TOKENS][0], self._arrays[ports.POSITIONS][0] = tokens[0], start
            if (logits := self._step()) is not None:
                return np.asarray(logits[0, 0])
        given = {
            ports.TOKENS: np.array([tokens], INT64),
            ports.POSITIONS: np.arange(start, start + len(tokens), dtype=INT64),
        }
        return np.asarray(self._run(self._writing, self._arrays | given, deadline)[0, 0])

    def _run(self, model: Variants, arrays: dict[str, Array], deadline: Deadline | None) -> Array:
        results = model.run([arrays[port.name] for port in model.inputs], self._state, deadline)
        for port, result in zip(model.outputs, results, strict=True):
            if (pool := arrays.get(port.name.removeprefix(ports.WRITTEN), result)) is not result:
                pool[...] = result  # the backend does not write in place
        return np.asarray(results[0])


def _zeros(port: Port) -> Array:
    shape, dtype = fixed_shape(port), np.dtype(port.dtype)
    array: Array = np.ndarray(
        shape, dtype, reserve_pages(math.prod(shape) * dtype.itemsize, huge=port.name.startswith(ports.HEARD))
    )
    commit_pages(array.reshape(-1).view(np.uint8))
    return array
