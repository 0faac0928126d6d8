#!/usr/bin/env python3
"""Writes docs/operators.md from the tables of importers."""

import textwrap
from pathlib import Path

import onnx.defs

from tensorkiln.formats.mnn import flatbuffer, reader
from tensorkiln.formats.mnn import table as mnn
from tensorkiln.formats.onnx.table import NEWEST_OPSETS, importers
from tensorkiln.formats.tensorflow import table as tensorflow
from tensorkiln.formats.tflite import table as tflite
from tensorkiln.formats.tflite.flatbuffer import enumeration
from tensorkiln.formats.torch import table as aten

PAGE = Path(__file__).parents[1] / "docs/operators.md"
DECODED_IN_PYTHON = {"ImageDecoder"}
TAKEN_BY_THE_READER = {"ASSIGN_VARIABLE", "CALL_ONCE", "HASHTABLE", "HASHTABLE_IMPORT", "READ_VARIABLE", "VAR_HANDLE"}
NOT_OPERATORS = {"CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}

INTRODUCTION = """\
# Operators

`scripts/document_operators.py` writes this page from the importers' tables. [Differences](differences.md) lists where
answers differ from ONNX Runtime's, and what is refused for other reasons than an attribute's value.
[Formats](formats.md) does so for [TFLite and Circle](#tflite-and-circle).

Each ONNX operator has the meaning that it has in the model's own opset. Numbers after a name are the opsets at which
separate importers take over. Functions that a model defines are inlined.

On the CPU backend, a node that takes or gives strings, complex numbers, sequences, optionals or maps runs in NumPy.
The operators marked † always do. `model.fallbacks` names those of a loaded model.
"""


def paragraph(text):
    return textwrap.fill(text, 120).replace("~", " ") + "\n"


def schemas(domain):
    return {schema.name: schema for schema in onnx.defs.get_all_schemas() if schema.domain == domain}


def always_falls_back(schema):
    def may_be_numbers(parameter):
        return any(type.startswith("tensor(") and type != "tensor(string)" for type in parameter.types)

    return schema.name in DECODED_IN_PYTHON or not all(map(may_be_numbers, (*schema.inputs, *schema.outputs)))


def entry(name, versions, schema):
    opsets = f"~({',~'.join(map(str, sorted(importer.since for importer in versions)))})" if len(versions) > 1 else ""
    return name + ("†" if schema and always_falls_back(schema) else "") + opsets


def restrictions(operators):
    """Table rows, each for all operators that restrict an attribute alike. Flags are left out."""
    groups = {}
    for name, versions in operators.items():
        for importer in versions:
            for attribute in importer.signature.parameters:
                if (choices := importer.choices(attribute)) and set(choices) != {0, 1}:
                    values = ", ".join(f"`{choice}`" if choice != "" else "empty" for choice in choices)
                    groups.setdefault((attribute, values), {})[name] = None
    return [f"| {', '.join(names)} | `{attribute}` | {values} |" for (attribute, values), names in groups.items()]


def restriction_table(operators):
    rows = restrictions(operators)
    return ["\n".join(["| Operators | Attribute | Supported values |", "|---|---|---|", *rows, ""])] if rows else []


def section(domain):
    operators = {name: versions for (own, name), versions in sorted(importers().items()) if own == domain}
    standard = schemas(domain)
    missing = sorted(standard.keys() - operators.keys())
    summary = f"{len(operators)} operator{'s' * (len(operators) > 1)}"
    if domain in NEWEST_OPSETS:
        summary += f", in opsets 1 to {NEWEST_OPSETS[domain]}"
    if standard:
        summary += f". Missing: {', '.join(missing) or 'none'}"
    entries = ", ".join(entry(name, versions, standard.get(name)) for name, versions in operators.items())
    parts = [f"## {domain or 'ai.onnx'}\n", paragraph(summary + "."), paragraph(entries)]
    return "\n".join(parts + restriction_table(operators))


def tflite_section():
    """Circle's own operators have negative codes."""
    codes = {name: code for code, name in enumeration("BuiltinOperator").items() if name not in NOT_OPERATORS}
    supported = {name for name, _ in tflite.importers()} | TAKEN_BY_THE_READER
    families = {
        "builtin operators": {name for name, code in codes.items() if code >= 0},
        "operators of Circle's own": {name for name, code in codes.items() if code < 0},
        "custom operators": supported - codes.keys(),
    }
    parts = ["## TFLite and Circle\n"]
    for family, names in families.items():
        parts.append(paragraph(f"{len(names & supported)} {family}: {', '.join(sorted(names & supported))}."))
        if missing := sorted(names - supported):
            parts.append(paragraph(f"Missing: {', '.join(missing)}."))
    operators = {name: [importer] for (name, _), importer in sorted(tflite.importers().items())}
    return "\n".join(parts + restriction_table(operators))


def torch_section():
    names = sorted({name.removesuffix(".default") for name in aten.importers() if not name.startswith("tensorkiln.")})
    summary = f"{len(names)} operators of ATen and of sizes, with all of Core ATen, and the forms that work in place."
    return "\n".join(["## PyTorch\n", paragraph(summary), paragraph(", ".join(f"`{name}`" for name in names))])


def tensorflow_section():
    operators = {name: [each] for name, each in sorted(tensorflow.importers().items()) if "." not in name}
    summary = (
        f"{len(operators)} operators of [frozen graphs](tensorflow.md), beside constants, placeholders, calls, "
        "If, Case, While, and the Switch, Merge, Enter, Exit, LoopCond and NextIteration of TensorFlow 1."
    )
    entries = ", ".join(name + "†" * (name == "DecodeWav") for name in operators)
    return "\n".join(["## TensorFlow\n", paragraph(summary), paragraph(entries), *restriction_table(operators)])


def mnn_section():
    known = set(flatbuffer.enumeration("OpType").values())
    supported = known & (mnn.importers().keys() | reader.TAKEN_BY_THE_READER)
    listed, missing = (", ".join(sorted(names)) for names in (supported, known - supported))
    return "\n".join(
        ["## MNN\n", paragraph(f"{len(supported)} operators: {listed}."), paragraph(f"Missing: {missing}.")]
    )


def page():
    onnx_sections = map(section, sorted({domain for domain, _ in importers()}))
    return "\n".join(
        [INTRODUCTION, *onnx_sections, tflite_section(), torch_section(), tensorflow_section(), mnn_section()]
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
