import pytest
from support.processes import status as run
from support.tuning import convolutional, write_pictures

import tensorkiln
from tensorkiln.tools.finetune import heads


@pytest.fixture(autouse=True)
def few_epochs(monkeypatch):
    monkeypatch.setattr(heads, "_HEAD_EPOCHS", 2)


@pytest.fixture
def pictures(tmp_path):
    return write_pictures(tmp_path / "pictures")


@pytest.fixture
def tune(tmp_path, pictures):
    """Writes `tune.output`."""

    def call(source=None, data=pictures, **options):
        usual = {"backend": "reference"} | ({"normalise": "unit", "augmentations": 1} if data is pictures else {})
        return tensorkiln.finetune(source or convolutional(), data, call.output, **usual | options)

    call.output = tmp_path / "tuned.kiln"
    return call


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Gives what was printed, or for another status the errors."""
    monkeypatch.chdir(tmp_path)

    def call(line, *more, status=0):
        code, printed = run([*line.split(), *more]), capsys.readouterr()
        assert code == status, printed.err
        return printed.err if status else printed.out

    return call
