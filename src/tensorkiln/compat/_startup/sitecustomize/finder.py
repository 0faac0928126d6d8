"""Answers for the other runtimes' modules and distributions. It imports tensorkiln only when one is imported."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec

from .children import warn

TYPE_CHECKING = False  # `typing` would slow every start
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.metadata import Distribution, DistributionFinder
    from types import ModuleType

RUNTIMES = {
    "onnxruntime": ("tensorkiln.compat.onnxruntime", "1.32.0"),
    "ai_edge_litert": ("tensorkiln.compat.litert", "2.4.1"),
    "tflite_runtime": ("tensorkiln.compat.litert", "2.14.0"),
}
"""The package that answers for each, and the release whose interface it follows."""

_IDENTITY = ("__name__", "__spec__", "__loader__", "__package__", "__path__")


def install() -> None:
    for name in RUNTIMES.keys() & sys.modules.keys():
        warn(f"a .pth file imported {name} as Python started, so the installed one runs the models")
    sys.meta_path.insert(0, Finder())


def _our_name(name: str) -> str:
    runtime, dot, rest = name.partition(".")
    return RUNTIMES[runtime][0] + dot + rest


class Finder:
    """A module of its making holds what ours holds, under the other's name and with no folder to search."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        runtime = name.partition(".")[0]
        if runtime not in RUNTIMES:
            return None
        if name == runtime:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        from importlib.util import find_spec

        if ours := find_spec(_our_name(name)):
            return ModuleSpec(name, self, is_package=ours.submodule_search_locations is not None)  # type: ignore[arg-type]
        # The finder of an editable install goes by the name alone.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        if any(other.find_spec(name, path) for other in later if hasattr(other, "find_spec")):
            raise ModuleNotFoundError(f"tensorkiln answers for {runtime}, and has no module {name!r}", name=name)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        try:
            ours = importlib.import_module(_our_name(name))
        except ImportError as error:
            # A client may catch the error, and turn to another runtime.
            warn(f"{sys.executable} cannot import {name}: install tensorkiln for this Python ({error})")
            raise
        vars(module).update({key: value for key, value in vars(ours).items() if key not in _IDENTITY})
        if name in RUNTIMES:
            vars(module)["__version__"] = RUNTIMES[name][1]

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> list[Distribution]:
        """A search of particular folders, such as pip's, gets only what lies in them."""
        if context is not None and list(context.path) != sys.path:
            return []
        wanted = context.name.lower().replace("-", "_").replace(".", "_") if context and context.name else None
        return [_distribution(name) for name in RUNTIMES if wanted in (None, name)]


def _distribution(name: str) -> Distribution:
    import os
    from importlib.metadata import Distribution
    from pathlib import Path

    texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name.replace('_', '-')}\nVersion: {RUNTIMES[name][1]}\n"
        "Summary: Answered by tensorkiln\n",
        "top_level.txt": f"{name}\n",
    }

    class Answered(Distribution):
        def read_text(self, filename: str) -> str | None:
            return texts.get(filename)

        def locate_file(self, path: str | os.PathLike[str]) -> Path:
            return Path(__file__).parent / path

    return Answered()
