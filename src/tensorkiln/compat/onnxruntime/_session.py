"""`InferenceSession`."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorkiln.compat._errors import Fail, InvalidArgument, Unsupported, translating
from tensorkiln.compat._models import compile_read, open_source
from tensorkiln.compat.onnxruntime._declarations import Declarations, ModelMetadata, NodeArg
from tensorkiln.compat.onnxruntime._options import CPU_PROVIDER, Providers, RunOptions, SessionOptions, check_providers
from tensorkiln.compat.onnxruntime._values import IOBinding, OrtValue
from tensorkiln.errors import CancelledError, Error
from tensorkiln.formats.source import Location, Source
from tensorkiln.ir.program import Program
from tensorkiln.model.loading import load
from tensorkiln.model.model import Model


class InferenceSession:
    """Any number of threads may run it at once. Its own names are mangled, since clients' subclasses add theirs."""

    @translating
    def __init__(
        self,
        path_or_bytes: Location,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes | bytearray | memoryview):
            raise TypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be this module's SessionOptions, not {type(sess_options)}")
        options = sess_options or SessionOptions()
        if keywords.get("read_config_from_model"):  # ONNX Runtime ignores the keywords that it does not know
            raise Unsupported("read_config_from_model= is not supported, and ignoring it could change results")
        if options.optimized_model_filepath:
            raise Unsupported("optimized_model_filepath is not supported: tensorkiln caches what it compiles instead")
        check_providers(providers, provider_options)
        self.__threads = options.intra_op_num_threads if options.intra_op_num_threads > 0 else None
        self.__source = open_source(path_or_bytes)
        self.__declared = Declarations(self.__source, options)
        self.__model = load(path_or_bytes, threads=self.__threads, shapes=self.__declared.fixed_shapes)
        self.__inputs, self.__outputs = self.__declared.arguments(self.__model.inputs, self.__model.outputs)
        self.__output_names = [argument.name for argument in self.__outputs]
        self.__overridable = frozenset(argument.name for argument in self.__declared.overridable)
        self.__overridden: dict[frozenset[str], Model] = {}
        # These are private in ONNX Runtime too, but clients read them.
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = self.__source.name if is_path else None
        self._model_bytes = None if is_path else path_or_bytes
        self._sess_options, self._model_meta = options, self.__declared.metadata
        self._inputs_meta, self._outputs_meta = _copies(self.__inputs), _copies(self.__outputs)
        self._providers = [CPU_PROVIDER]
        self._provider_options: dict[str, dict[str, str]] = {CPU_PROVIDER: {}}

    def get_inputs(self) -> list[NodeArg]:
        return _copies(self.__inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _copies(self.__outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _copies(self.__declared.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self.__declared.metadata)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    @translating
    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        check_providers(providers, provider_options)

    def disable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        if self._sess_options.enable_profiling:
            raise Unsupported("a session writes no profile: `tensorkiln profile MODEL --trace FILE` does")
        return ""

    @translating
    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or with no names all of them."""
        if isinstance(output_names, str) or not hasattr(input_feed, "items"):
            raise TypeError("run takes a list of output names or None, then a dict from input name to array")
        feeds = {
            name: given._content if type(given) is OrtValue else given
            for name, given in input_feed.items()
            if given is not None
        }
        model = self.__model if self.__overridable.isdisjoint(feeds) else self.__overriding(feeds)
        cancelled = None if run_options is None else lambda: run_options.terminate
        try:
            results = model.run(feeds, cancelled=cancelled)
        except CancelledError:
            raise Fail("the run has ended, as its options have the terminate flag set") from None
        try:
            return [results[name] for name in output_names or self.__output_names]
        except KeyError as error:
            known = ", ".join(map(repr, self.__output_names))
            raise InvalidArgument(f"there is no output {error}: the model gives {known}") from None

    def __overriding(self, feeds: Mapping[str, Any]) -> Model:
        """Weights are compiled in, so each set of them that is fed has a model of its own."""
        if (fed := self.__overridable.intersection(feeds)) not in self.__overridden:
            self.__overridden[fed] = Model(compile_read(_read_with, self.__source, sorted(fed), threads=self.__threads))
        return self.__overridden[fed]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, message)`. The message is empty unless the run failed."""

        def work(feeds: Mapping[str, Any]) -> None:
            try:
                results, message = self.run(output_names, feeds, run_options), ""
            except (Error, TypeError) as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding._buffers:
            raise InvalidArgument("no output is bound")
        iobinding._store(self.run(list(iobinding._buffers), iobinding._inputs, run_options))


def _copies(arguments: Sequence[NodeArg]) -> list[NodeArg]:
    """Clients write their own sizes into the shapes that they get."""
    return [replace(argument, shape=list(argument.shape)) for argument in arguments]


def _read_with(source: Source, fed: Sequence[str]) -> Program:
    from tensorkiln.formats.onnx.reader import read_onnx  # a cached model does without the importers

    source.check_unchanged()
    program = read_onnx(source, fed)
    program.graph.remove_dead_nodes()
    return replace(program, sources=[source], release_source=source.release_pages)
