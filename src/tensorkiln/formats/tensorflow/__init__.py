"""TensorFlow's frozen graphs. Nothing here imports TensorFlow."""

import re

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.source import Source

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
SAVED_MODEL = re.compile(rb"\x08\x01\x12[\x80-\xff]{0,9}[\x00-\x7f][\x0a\x12]|\s*saved_model_schema_version\s*:")
"""ONNX's first version starts alike, but has its producer's name where this has a further message."""
TEXT_GRAPH = re.compile(rb"(?:\s|#[^\n]*\n)*+node\s*:?\s*[{<]")
HEAD_BYTES = 4096

_FREEZE_SAVED_MODEL = """Freeze it with TensorFlow, and load the file that this writes:
  from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
  saved = tf.saved_model.load(FOLDER)
  frozen = convert_variables_to_constants_v2(saved.signatures["serving_default"])
  tf.io.write_graph(frozen.graph, ".", "frozen.pb", as_text=False)"""
FREEZE_GRAPH = """Freeze it with TensorFlow, in a session that has restored its checkpoint:
  frozen = tf.compat.v1.graph_util.convert_variables_to_constants(session, session.graph_def, [OUTPUT_NAME])
  tf.io.write_graph(frozen, ".", "frozen.pb", as_text=False)
For a tf.function, `convert_variables_to_constants_v2(concrete_function).graph` is the frozen graph"""


def is_tensorflow(source: Source) -> bool:
    """A graph's first field is a message, where ONNX's is a number. What is only to be refused counts too."""
    head = bytes(source.data[:HEAD_BYTES])
    return head.startswith(b"\x0a") or bool(SAVED_MODEL.match(head) or TEXT_GRAPH.match(head))


def saved_model_refusal(name: str) -> UnsupportedError:
    return UnsupportedError(f"{name} is a TensorFlow SavedModel, not a frozen graph. {_FREEZE_SAVED_MODEL}")
