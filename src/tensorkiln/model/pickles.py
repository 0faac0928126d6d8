"""What pickles name. A pickle opens in every later release, so `reload` never moves, and keeps taking what it took."""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from tensorkiln.model.loading import Options
from tensorkiln.model.model import Model
from tensorkiln.model.preprocessing.options import Configured
from tensorkiln.model.reading import Selection

Digests = Mapping[str | None, str] | None

_FIRST_RELEASE = {
    "tensorkiln._loading": {"_Arguments": f"{__name__}:_FirstOptions", "load": "tensorkiln:load"},
    "tensorkiln._model": {"State": "tensorkiln:State", "Model": "tensorkiln:Model"},
    "tensorkiln._media": {},
    "tensorkiln._media.preprocessing": {"Preprocessing": "tensorkiln:Preprocessing"},
    "tensorkiln._llm": {name: f"tensorkiln.tasks.text:{name}" for name in ("ContextError", "load_language_model")},
    "tensorkiln._quantize": {"quantize": "tensorkiln:quantize"},
    "tensorkiln.compose": {},
    "tensorkiln.compose.specialise": {"_LocatedLimitError": "tensorkiln.system.limits:LimitError"},
    "tensorkiln.ir.limits": {"LimitError": "tensorkiln.system.limits:LimitError"},
    "tensorkiln.ir.faults": {"InternalError": "tensorkiln.system.faults:InternalError"},
}
"""The classes and functions that its pickles hold, by their modules of that time."""


def pickled(options: Options, source: Any, digests: Digests = None) -> tuple[Callable[..., Model], tuple[Any, ...]]:
    configured = options.selection.preprocessing
    plain = (
        vars(options)
        | vars(options.selection)
        | ({"configs": configured.configs, "preprocessing": configured.preprocessing} if configured else {})
        | ({"settled": configured.settled} if configured and configured.settled else {})
    )
    return reload, (source, digests, {name: value for name, value in plain.items() if name != "selection"})


def reload(source: Any, digests: Digests, options: Mapping[str, Any]) -> Model:
    rest = dict(options)
    preprocessing, configs = rest.pop("preprocessing"), rest.pop("configs", None)
    configured = preprocessing and Configured(preprocessing, configs, rest.pop("settled", None))
    selection = Selection.of(
        rest.pop("shapes"), rest.pop("outputs"), rest.pop("signature"), configured, rest.pop("inputs", None)
    )
    return Options(**rest, selection=selection).load(source, digests)


class _FirstOptions:
    def load(self, source: Any, digests: Digests = None) -> Model:
        return reload(source, digests, vars(self))


def _moved(classes: Mapping[str, str], name: str) -> Any:
    if name not in classes:
        raise AttributeError(name)
    return pkgutil.resolve_name(classes[name])


def open_first_release() -> None:
    """`pickle` looks a class up by importing its module, which imports tensorkiln first."""
    for name, classes in _FIRST_RELEASE.items():
        vars(sys.modules.setdefault(name, ModuleType(name)))["__getattr__"] = functools.partial(_moved, classes)
