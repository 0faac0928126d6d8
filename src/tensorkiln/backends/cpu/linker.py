"""Compiles LLVM IR to object code, and loads object code into this process."""

from __future__ import annotations

import atexit
import functools
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite.binding as llvm

from tensorkiln._forks import held_across_forks
from tensorkiln.backends.cpu.target import Target, host_architecture

LLVM_VERSION = llvm.llvm_version_info
_LLVM_LOCK = llvm.ffi.lib._lock
held_across_forks.append(_LLVM_LOCK)


class _LastOut:
    """Keeps daemon threads out of LLVM while its globals are destroyed, which would crash the exiting process.

    `atexit` drops this after its last handler, so a handler may still wait for a thread that compiles.
    """

    def __del__(self) -> None:
        if not threading.main_thread().is_alive():  # `multiprocessing` drops it in a child that has just started
            _LLVM_LOCK.__enter__()


atexit.register(id, _LastOut())


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def triple_of(target: Target) -> str:
    """Code for another architecture is for Linux."""
    is_native = target.architecture == host_architecture()
    return str(llvm.get_process_triple()) if is_native else f"{target.architecture}-unknown-linux-gnu"


def _machine(target: Target, level: int) -> Any:
    _initialise()
    features = ",".join(f"+{feature}" for feature in sorted(target.features))
    cpu = "x86-64" if target.architecture == "x86_64" else "generic"
    return llvm.Target.from_triple(triple_of(target)).create_target_machine(
        cpu=cpu, features=features, opt=level, reloc="pic", codemodel="small"
    )


def compile_object(text: str, target: Target, *, optimise: bool = True) -> bytes:
    """The generators write code as it should run, so only a few cheap passes come before instruction selection."""
    machine = _machine(target, 2 if optimise else 0)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_dead_code_elimination_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return bytes(machine.emit_object(module))


def _unload(tracker: Any, engine: Any) -> None:
    tracker.close()
    engine.close()


class Library:
    """Loaded code, which is unloaded when this is dropped. The C library's symbols resolve by themselves."""

    def __init__(self, objects: Iterable[bytes], exports: Iterable[str], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        _initialise()
        # A shared engine keeps 10 kB of each library that it has unloaded. LLVM's older linker, the only one for
        # Windows, maps each section by itself, and aborts the process if they land more than 2 GB apart.
        engine = llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")
        self._tracker = builder.link(engine, "library")
        weakref.finalize(self, _unload, self._tracker, engine).atexit = False

    def address(self, name: str) -> int:
        return int(self._tracker[name])
