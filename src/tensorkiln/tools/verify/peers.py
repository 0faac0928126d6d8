"""ONNX Runtime and LiteRT as witnesses. Each runs in a process of its own, and is never imported here."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.errors import Error, UnsupportedError
from tensorkiln.ir.types import STRING
from tensorkiln.system.packages import require_packages
from tensorkiln.tools.verify.measure import Arrays

_START = """
import json, pathlib, sys
import numpy as np

model, folder = sys.argv[1], pathlib.Path(sys.argv[2])
job = json.loads((folder / "job.json").read_text())
feeds = dict(zip(job["inputs"], np.load(folder / "inputs.npz").values()))
names = job["outputs"]
"""
_ONNX_RUNTIME = """
import onnxruntime

options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
options.log_severity_level = 4
if not job["are_outputs"]:
    import onnx

    beside = str(pathlib.Path(model).absolute().parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", beside)
    proto = onnx.load(model, "protobuf", load_external_data=False)
    declared = {output.name for output in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in declared)
    model = proto.SerializeToString()
results = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(names, feeds)
"""
_LITERT = """
from ai_edge_litert.interpreter import Interpreter, OpResolverType

interpreter = Interpreter(
    model_path=model,
    experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
    experimental_preserve_all_tensors=not job["are_outputs"],
)
inputs = list(zip(interpreter.get_input_details(), feeds.values(), strict=True))
for port, array in inputs:
    if tuple(port["shape"]) != array.shape:
        interpreter.resize_tensor_input(port["index"], array.shape)
interpreter.allocate_tensors()
for port, array in inputs:
    interpreter.set_tensor(port["index"], array)
interpreter.invoke()
indices = {}
for tensor in (*interpreter.get_output_details(), *interpreter.get_tensor_details()):
    name = tensor["name"] or f"tensor_{tensor['index']}"
    while indices.setdefault(name, tensor["index"]) != tensor["index"]:
        name += f"_{tensor['index']}"
results = [interpreter.get_tensor(indices[name]) for name in names]
"""
_END = """
if "tensorkiln" in sys.modules:
    sys.exit("under `tensorkiln exec` it is tensorkiln itself, so the comparison would show nothing")
parts = {}
for name, result in zip(names, results):
    if isinstance(result, list) and result and isinstance(result[0], dict):
        parts |= {f"{name}[{key}]": np.array([item[key] for item in result]) for key in result[0]}
    elif isinstance(result, list):
        parts |= {f"{name}[{position}]": item for position, item in enumerate(result)}
    elif result is not None:
        parts[name] = np.asarray(result)
(folder / "names.json").write_text(json.dumps(list(parts)))
np.savez(folder / "outputs.npz", *(part.astype(str) if part.dtype.kind in "OS" else part for part in parts.values()))
"""
PEERS = {"onnxruntime": ("onnxruntime", _ONNX_RUNTIME), "litert": ("ai_edge_litert", _LITERT)}
"""The module and the script of each."""


class Peer:
    """It runs its plainest kernels, with no rewrites, so that asking for a tensor changes no answer."""

    def __init__(self, name: str, model: Path, feeds: Mapping[str, Any], outputs: Sequence[str]) -> None:
        """The `feeds` are in the model's order. `outputs` are tensors that the file is known to give."""
        module, self._script = PEERS[name]
        require_packages(f"comparing with {name}", module.replace("_", "-"), module)
        for key, fed in feeds.items():
            if not isinstance(fed, np.ndarray) or fed.dtype.type.__module__ != "numpy":
                raise UnsupportedError(f"input {key!r} cannot be passed to {name}: it is no tensor of a NumPy type")
        self._name, self._model, self._feeds, self._outputs = name, model, feeds, set(outputs)

    def knows(self, name: str) -> bool:
        return True

    def give(self, names: Sequence[str]) -> Arrays:
        job = {"inputs": list(self._feeds), "outputs": list(names), "are_outputs": self._outputs.issuperset(names)}
        with tempfile.TemporaryDirectory(prefix="tensorkiln-") as temporary:
            folder = Path(temporary)
            (folder / "job.json").write_text(json.dumps(job))
            (folder / "peer.py").write_text(_START + self._script + _END)
            arrays = [array.astype(str) if array.dtype == STRING else array for array in self._feeds.values()]
            np.savez(folder / "inputs.npz", *arrays)
            finished = subprocess.run(
                [sys.executable, folder / "peer.py", self._model, folder],
                env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="backslashreplace",
            )
            if finished.returncode:
                *_, reason = "no message", *finished.stderr.strip().splitlines()
                raise Error(f"{self._name} cannot run {self._model} (status {finished.returncode}): {reason}")
            with np.load(folder / "outputs.npz") as outputs:
                return dict(zip(json.loads((folder / "names.json").read_text()), outputs.values(), strict=True))
