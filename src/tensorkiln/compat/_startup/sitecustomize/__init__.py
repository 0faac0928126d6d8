"""What each Python under `tensorkiln exec` runs as it starts. That Python may be older, and may lack tensorkiln."""

import importlib
import sys

from . import children, finder


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != children.FOLDER]
    finder.install()
    sys.addaudithook(children.watch)
    _run_the_programs_own()


def _run_the_programs_own() -> None:
    ours = sys.modules.pop(__name__)
    del sys.modules[children.__name__], sys.modules[finder.__name__]
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = ours  # the import that is under way looks for it


if __name__ == "sitecustomize":
    _start()
