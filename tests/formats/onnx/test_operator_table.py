"""The table of ONNX importers, against the standard's schemas and the page that is made from it."""

import runpy

import numpy as np
import onnx
import pytest
from support.onnx_models import single_node
from support.paths import ROOT

import tensorkiln
from tensorkiln.formats.onnx.table import NEWEST_OPSETS, find_importer

GENERATOR = runpy.run_path(str(ROOT / "scripts/document_operators.py"))
EXAMPLES = {"INT": 1, "FLOAT": 0.5, "STRING": "a", "INTS": (1,), "FLOATS": (0.5,), "STRINGS": ("a",)}


def test_page_is_current():
    assert GENERATOR["PAGE"].read_text("utf-8") == GENERATOR["page"](), "run scripts/document_operators.py"


@pytest.mark.parametrize("domain", ["", "ai.onnx.ml"])
def test_every_attribute_of_every_version_is_taken(domain):
    names = {schema.name for schema in onnx.defs.get_all_schemas_with_history() if schema.domain == domain}
    for opset in range(1, NEWEST_OPSETS[domain] + 1):
        for name in (name for name in names if onnx.defs.has(name, opset, domain)):
            importer = find_importer(domain, name, opset)
            assert importer, (name, opset)
            for key, attribute in onnx.defs.get_schema(name, opset, domain).attributes.items():
                if key in ("consumed_inputs", "output_sequence"):
                    continue
                assert key in importer.signature.parameters, (name, opset, key)
                if attribute.type.name in EXAMPLES:
                    assert importer.fits(key, EXAMPLES[attribute.type.name]), (name, opset, key)


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("Softmax", {"axis": 1.0}),
        ("Transpose", {"perm": [1.0, 0.0]}),
        ("Transpose", {"perm": 1}),
        ("LeakyRelu", {"alpha": "small"}),
        ("Gelu", {"approximate": 1}),
        ("If", {"then_branch": 1, "else_branch": 2}),
    ],
)
def test_attribute_of_the_wrong_type(operator, attributes):
    with pytest.raises(tensorkiln.ModelError, match=r"node 'only': its attribute '\w+' has the wrong type"):
        tensorkiln.load(single_node(operator, np.ones((2, 2), np.float32), **attributes)[0])
