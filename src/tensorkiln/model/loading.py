"""`load`, and what its options mean."""

from __future__ import annotations

import functools
import operator
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.backends import Backend
from tensorkiln.backends.reference import ReferenceBackend
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.configs import Configs
from tensorkiln.formats.source import Location, Source
from tensorkiln.model.model import Model
from tensorkiln.model.preprocessing.options import Configured, Preprocessing
from tensorkiln.model.reading import Inputs, Selection, Shapes, listed, open_source
from tensorkiln.model.stores import SavedCode, cached
from tensorkiln.model.variants import MOST_VARIANTS, Store, Variants
from tensorkiln.storage.container import is_container
from tensorkiln.system.forks import delaying_forks

if TYPE_CHECKING:
    from tensorkiln.ops.unresolved import CustomOperator


def load(
    source: Location,
    backend: str = "cpu",
    threads: int | None = None,
    shapes: Shapes | None = None,
    precision: str = "f32",
    target: str | None = None,
    outputs: Sequence[str] | None = None,
    *,
    inputs: Inputs | None = None,
    signature: str | None = None,
    trust_code: bool = False,
    preprocessing: Preprocessing | None = None,
    device: str | None = None,
    cache: bool | None = None,
    operators: Iterable[CustomOperator] = (),
) -> Model:
    """Reads a model and compiles it.

    Args:
        source: a path, the file's bytes, or "hf://owner/repo/file", where "repo@revision" names a revision; or
            PyTorch's `ExportedProgram`, which counts as bytes.
        backend: "cpu" for machine code, "gpu" for CUDA or OpenCL, or "reference" for NumPy.
        threads: by default, the physical cores that this process may use.
        shapes: fixes the open dimensions of inputs, by name.
        precision: "f32"; or to multiply in 16 bits with float32 sums, "bf16" on the CPU and "f16" on a GPU.
        target: the instruction set, such as "avx2"; by default, this CPU's.
        outputs: any tensors of the model, by their names in the file, in place of its own outputs.
        inputs: likewise any tensors, which become the inputs. What only computed them is left out. A dict also gives
            their types, for those that the file does not tell and that are not float32.
        signature: which entry point of a TFLite, Circle or .pt2 file to load; by default, the main one.
        trust_code: run the machine code that a .kiln file carries, which can do anything that this process can.
        preprocessing: compiled into the model, whose picture input then takes uint8 frames of any size.
        device: for the "gpu" backend, a name that `tensorkiln devices` lists, such as "cuda:0".
        cache: whether the compile cache, which holds the weights, is used. By default for files, but not for bytes.
        operators: your own, from `tensorkiln.graph.operator`, for the nodes that tensorkiln does not know.
    """
    if not isinstance(preprocessing, Preprocessing | None):
        raise UnsupportedError(f"preprocessing={preprocessing!r}: it must be a tensorkiln.Preprocessing")
    configured = Configured(preprocessing, Configs(source).read()) if preprocessing else None
    selection = Selection.of(shapes, outputs, signature, configured, inputs)
    options = Options(backend, threads, precision, target, device, trust_code, cache, listed(operators), selection)
    return options.load(source)


@dataclass(frozen=True)
class Options:
    """Those of `load`."""

    backend: str = "cpu"
    threads: int | None = None
    precision: str = "f32"
    target: str | None = None
    device: str | None = None
    trust_code: bool = False
    cache: bool | None = None
    operators: tuple[CustomOperator, ...] = ()
    selection: Selection = field(default_factory=Selection)

    @staticmethod
    def of(keywords: Mapping[str, Any]) -> Options:
        """From those of `load`, but for `preprocessing`."""
        rest = dict(keywords)
        chosen = {name: rest.pop(name, None) for name in ("shapes", "outputs", "signature", "inputs")}
        selection = Selection.of(**chosen)
        if unknown := sorted(rest.keys() - {each.name for each in fields(Options)}):
            raise TypeError(f"there is no option {unknown[0]!r}")
        return Options(operators=listed(rest.pop("operators", ())), selection=selection, **rest)

    def __post_init__(self) -> None:
        if not isinstance(self.cache, bool | None):
            raise UnsupportedError(f"cache={self.cache!r}: it must be True, False or None")

    def load(self, location: Location, digests: Mapping[str | None, str] | None = None) -> Model:
        """`digests` are those that the source, and the files beside it, must have."""
        backend = choose_backend(self.backend, self.threads, self.precision, self.target, self.device)
        source, configs = open_source(location), Configs(location)
        if any(source.digest(name) != digest for name, digest in (digests or {}).items()):
            raise ModelError(f"{source.name} has changed since the model was pickled")
        if self.caches(source):
            backend = backend.caching_kernels()
        read = functools.cache(lambda: configs.attached(self.selection.read(source, self.operators)))
        with delaying_forks():
            built = read().custom_digest if self.operators else ""
        needed = replace(self, operators=self.operators if built is None else ())
        reloader = _Reloader(needed, source, is_named=isinstance(location, str | os.PathLike), is_plain=built == "")
        return Model(Variants(read, backend, None if built is None else self._store(source, backend, built)), reloader)

    def caches(self, source: Source) -> bool:
        return bool(source.path) if self.cache is None else self.cache

    def _store(self, source: Source, backend: Backend, built: str) -> Store | None:
        """What operators have `built` is known for the general variant only."""
        is_cached = self.caches(source)
        most = 1 if built else MOST_VARIANTS
        behind = cached(source, (self.selection, built), backend, most=most) if is_cached else None
        is_whole = self.selection == Selection() and not built
        if self.trust_code and is_whole and is_container(source.data) and (codes := backend.code_format):
            copies = cached(source, ("saved code", self.target is None), backend) if is_cached else None
            return SavedCode(source, codes, copies, behind)
        return behind


class _Reloader:
    """A model is pickled by its name while that stands for what was loaded. Otherwise the pickle holds the model."""

    def __init__(self, options: Options, source: Source, *, is_named: bool, is_plain: bool) -> None:
        """A model is plain if no operator of the user's has a part in it."""
        self._options, self._source, self._is_plain, self.operators = options, source, is_plain, options.operators
        self._name = source.name if is_named else None
        if self._name and not self._name.startswith("hf://"):
            self._name = str(Path(self._name).absolute())
        self._file = self._file_now()

    def _file_now(self) -> tuple[int, int, int] | None:
        with suppress(OSError):
            status = os.stat(self._name or "")
            # On Windows the model may hold a copy, which does not see a write to the file.
            return status.st_dev, status.st_ino, status.st_mtime_ns if os.name == "nt" else 0
        return None

    def reduce(self, model: Model) -> tuple[Callable[..., Model], tuple[Any, ...]]:
        from tensorkiln.model.pickles import pickled

        source, options = self._source, self._options
        if self._name is None and self._is_plain:
            return pickled(options, source.data.obj)
        source.check_unchanged()
        if self._is_plain and not source.folder and self._file_now() == self._file:
            with suppress(ModelError):  # a file of weights is no longer beside the model
                return pickled(
                    options, self._name, {name: source.digest(name) for name in (None, *source.names_beside)}
                )
        return pickled(replace(options, selection=Selection(), cache=options.caches(source)), saved_bytes(model))


def saved_bytes(model: Model) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        model.save(saved := Path(folder, "model.kiln"))
        return saved.read_bytes()


def check_code_options(threads: int | None, precision: str, backend: str = "cpu") -> None:
    if threads is not None and (not hasattr(threads, "__index__") or threads < 1):
        raise UnsupportedError(f"threads={threads!r}: it must be a positive integer")
    if precision not in ("f32", narrow := "f16" if backend == "gpu" else "bf16"):
        raise UnsupportedError(f"precision={precision!r}: it must be 'f32' or {narrow!r} for backend={backend!r}")


def choose_backend(
    name: str, threads: int | None, precision: str, target: str | None, device: str | None = None
) -> Backend:
    check_code_options(threads, precision, name)
    if name != "gpu" and device is not None:
        raise UnsupportedError(f"device={device!r} is for backend='gpu', not {name!r}")
    if name == "reference":
        return ReferenceBackend()
    if name not in ("cpu", "gpu"):
        raise UnsupportedError(f"backend={name!r}: it must be 'cpu', 'gpu' or 'reference'")
    from tensorkiln.backends.cpu.backend import CpuBackend  # loads LLVM

    cpu = CpuBackend(
        target, None if threads is None else operator.index(threads), precision if name == "cpu" else "f32"
    )
    if name == "cpu":
        return cpu
    from tensorkiln.backends.gpu.backend import GpuBackend
    from tensorkiln.backends.gpu.devices import choose_device

    return GpuBackend(choose_device(device), cpu, precision)
