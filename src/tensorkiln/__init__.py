"""tensorkiln compiles neural networks to machine code for this computer, and runs them.

Public are the names exported here, `tensorkiln.graph` and `tensorkiln.compat`.
"""

from tensorkiln.errors import Error, InputError, ModelError, UnsupportedError
from tensorkiln.model import pickles as _pickles
from tensorkiln.model.loading import load
from tensorkiln.model.model import Model
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.model.state import State
from tensorkiln.tasks.embedding import load_embedder, load_reranker
from tensorkiln.tasks.speech import load_transcriber
from tensorkiln.tasks.text import load_language_model
from tensorkiln.tasks.vision import load_classifier, load_detector
from tensorkiln.tools.finetune import finetune
from tensorkiln.tools.quantize import quantize

__all__ = [
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "Preprocessing",
    "State",
    "UnsupportedError",
    "finetune",
    "load",
    "load_classifier",
    "load_detector",
    "load_embedder",
    "load_language_model",
    "load_reranker",
    "load_transcriber",
    "quantize",
]
__version__ = "0.1.0"

_pickles.open_first_release()
