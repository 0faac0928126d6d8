"""The settings of a session and of a run. Those that cannot change a result are accepted; the others are refused."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tensorkiln.compat._errors import Fail, InvalidArgument, Unsupported

CPU_PROVIDER = "CPUExecutionProvider"
Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

_HARMLESS_ENTRIES = (
    "disable_synchronize_execution_providers",
    "ep.dynamic.",
    "gpu_graph_id",
    "memory.",
    "mlas.disable_",
    "optimization.disable_",
    "session.allow_released_opsets_only",
    "session.disable_aot_function_inlining",
    "session.disable_double_qdq_remover",
    "session.disable_prepacking",
    "session.disable_qdq_constant_folding",
    "session.disable_quant_qdq",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.inter_op",
    "session.intra_op",
    "session.load_model_format",
    "session.qdqisint8allowed",
    "session.set_denormal_as_zero",
    "session.strict_shape_type_inference",
    "session.use_",
    "session.x64quantprecision",
)
"""How the keys start that concern threads, memory, checks, or which exact rewrites are made."""


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _refused(method: str, reason: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise Unsupported(f"{method} is not supported: {reason}")

    return refuse


@dataclass(slots=True, eq=False, kw_only=True)
class _Options:
    """It has slots, so that setting what does not exist is an error."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def _add_entry(self, key: str, value: str) -> None:
        is_switched_off = value == "0" and ("enable_" in key or "disable_" in key)
        if not is_switched_off and not key.startswith(_HARMLESS_ENTRIES):
            raise Unsupported(f"the config entry {key!r} is not supported, and ignoring it could change results")
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise Fail(f"there is no config entry {key!r}")
        return self._entries[key]


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions(_Options):
    terminate: bool = False
    """Stops runs from starting. One that has started goes on to its end."""
    only_execute_path_to_fetches: bool = False

    add_run_config_entry, get_run_config_entry = _Options._add_entry, _Options._get_entry
    add_active_adapter = _refused("add_active_adapter", "merge the adapter into the model")


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions(_Options):
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes_by_name: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    add_session_config_entry, get_session_config_entry = _Options._add_entry, _Options._get_entry
    register_custom_ops_library = _refused("register_custom_ops_library", "tensorkiln runs only its own operators")
    add_initializer = _refused("add_initializer", "weights come from the model's files")
    add_external_initializers = _refused("add_external_initializers", "weights come from the model's files")
    add_external_initializers_from_files_in_memory = _refused(
        "add_external_initializers_from_files_in_memory", "weights come from the model's files"
    )

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._sizes_by_denotation[denotation.upper()] = size


def check_providers(providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None) -> None:
    """As in ONNX Runtime, a provider that is absent is a warning. The CPU's options concern only its allocator."""
    if provider_options and len(provider_options) != len(providers or ()):
        raise InvalidArgument("providers and provider_options must have the same length")
    for provider in [providers] if isinstance(providers, str) else providers or ():
        if (name := provider if isinstance(provider, str) else provider[0]) != CPU_PROVIDER:
            warnings.warn(f"the provider {name!r} is not available: the model runs on the CPU", stacklevel=4)
