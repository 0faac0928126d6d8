"""`tensorkiln devices`."""

from collections.abc import Mapping
from typing import Any

from tensorkiln.cli.options import AsJson
from tensorkiln.cli.terminal import show_json, show_table

_NOTES = {"is_cpu": "a CPU", "tensor_cores": "tensor cores", "default": "the default"}


def devices(as_json: AsJson = False) -> None:
    """List the devices that --backend gpu can use, and what is missing for others."""
    from tensorkiln.backends.gpu.devices import default_device, find_all

    found = find_all()
    listed: list[dict[str, Any]] = [
        {
            "name": device.name,
            "model": device.model,
            "memory_bytes": device.memory,
            "is_cpu": device.is_cpu,
            "tensor_cores": bool(device.traits.tensor_cores),
            "default": device is default_device(),
        }
        for each in found.values()
        for device in each.devices
    ]
    problems = {interface: each.problem for interface, each in found.items() if each.problem}
    if as_json:
        show_json({"devices": listed, "problems": problems})
    else:
        show_table([*((device["name"], _text(device)) for device in listed), *problems.items()])


def _text(device: Mapping[str, Any]) -> str:
    notes = (note for key, note in _NOTES.items() if device[key])
    return ", ".join([device["model"], f"{device['memory_bytes'] >> 20:,} MiB", *notes])
