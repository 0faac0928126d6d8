"""A compiled model that takes Frigate's tensors, which are already scaled and transposed."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.formats.source import Location
from tensorkiln.ir.types import Array, is_float
from tensorkiln.model.feeds import accept_feeds
from tensorkiln.model.loading import Options
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.system.faults import contained
from tensorkiln.tasks.vision.subject import MASK_INPUT, SIZES_INPUT, Subject
from tensorkiln.tasks.vision.viewer import side_input
from tensorkiln.tools.serve.frigate.decoding import Decoder

_USUAL_SIDE = 320
_MOST_DECODERS = 16
_LONGEST_RUN_SECONDS = 20


class FrameDetector:
    """It is warm once it is made. The handshake tells no size, so a height and a width that are open stay so."""

    def __init__(self, location: Location, options: Options, is_stopping: Callable[[], bool]) -> None:
        self._subject = subject = Subject.read(location, options, Preprocessing())
        self._is_stopping, name = is_stopping, subject.preprocessing.input
        self._others = [port for port in subject.program.inputs if port.name != name]
        if unknown := [port.name for port in self._others if port.name not in (MASK_INPUT, SIZES_INPUT)]:
            raise UnsupportedError(f"the model needs {', '.join(map(repr, unknown))}, which Frigate does not send")
        if any(count != 1 for count in subject.layout.batch):
            raise UnsupportedError(f"the model takes {subject.layout.batch[0]} pictures at once, and Frigate sends one")
        self._model = options.load(location)
        [self._port] = (port for port in self._model.inputs if port.name == name)
        self._decoders: dict[tuple[str, tuple[int, int]], Decoder] = {}
        self.seconds = self._warm_up()
        """What a run takes."""

    def _warm_up(self) -> float:
        [sized] = (port for port in self._subject.program.inputs if port.name == self._port.name)
        blank = np.zeros([size if isinstance(size, int) else _USUAL_SIDE for size in sized.shape or ()], sized.dtype)
        is_guess = any(isinstance(side, str) for side in self._subject.layout.size)
        with suppress(*(InputError,) * is_guess):
            self._run(blank)
            start = time.monotonic()
            self._run(blank)
            return time.monotonic() - start
        return 0

    def takes(self, tensor: Array) -> bool:
        with suppress(InputError):
            self._accepted(tensor)
            return True
        return False

    @contained("detecting")
    def detect(self, tensor: Array, model_type: str) -> Array:
        outputs, key = self._run(self._accepted(tensor)), (model_type, self._size_of(tensor))
        if key not in self._decoders:
            if len(self._decoders) >= _MOST_DECODERS:
                self._decoders.clear()
            self._decoders[key] = Decoder(self._subject, *key, outputs)
        return self._decoders[key].rows(outputs)

    def _accepted(self, tensor: Array) -> Array:
        """Frigate has only uint8 and float32."""
        if tensor.dtype == np.uint8 and self._port.dtype == np.int8:
            tensor = (tensor ^ 0x80).view(np.int8)
        elif is_float(tensor.dtype) and self._port.dtype is not None and is_float(self._port.dtype):
            tensor = tensor.astype(self._port.dtype, copy=False)
        try:
            accept_feeds([self._port], {self._port.name: tensor})
        except InputError as error:
            raise InputError(f"{error}: see width, height, input_tensor and input_dtype in Frigate's model") from None
        return tensor

    def _size_of(self, tensor: Array) -> tuple[int, int]:
        height, width = tensor.shape[-2:] if self._subject.layout.is_planar else tensor.shape[-3:-1]
        return height, width

    def _run(self, tensor: Array) -> dict[str, Array]:
        feeds = {port.name: side_input(port, 1, self._size_of(tensor)) for port in self._others}
        feeds[self._port.name] = tensor
        return self._model.run(feeds, timeout=_LONGEST_RUN_SECONDS, cancelled=self._is_stopping)
