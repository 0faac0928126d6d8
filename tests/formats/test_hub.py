"""`hf://` names, through the hub's own client and a stand-in for the hub."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from support.hub import NEW, OLD, stand_in_hub
from support.onnx_models import assert_same, single_node

import tensorkiln
from tensorkiln.formats import hub as hub_names
from tensorkiln.formats.configs import Configs
from tensorkiln.tasks.text.folders import names_folder, open_folder

X = np.arange(12, dtype=np.float32).reshape(3, 4)
WEIGHTS = np.linspace(-1, 1, 4 * 300, dtype=np.float32).reshape(4, 300)
NAME = "hf://owner/repo/onnx/model.onnx"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def commit(name, weights):
        (folder := tmp_path / name).mkdir()
        model = onnx.load_from_string(single_node("MatMul", X, weights)[0])
        onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
        return {f"onnx/{file.name}": file.read_bytes() for file in folder.iterdir()} | {"config.json": name.encode()}

    with stand_in_hub({OLD: commit(OLD, WEIGHTS), NEW: commit(NEW, -WEIGHTS)}, tmp_path, monkeypatch) as server:
        yield server


def check(name, weights=WEIGHTS):
    assert_same(tensorkiln.load(name, backend="reference").run({"input0": X})["output0"], X @ weights)


def test_the_hub_gives_a_model_and_its_data(hub, tmp_path):
    check(NAME)
    check(tmp_path / f"hub/models--owner--repo/snapshots/{OLD}/onnx/model.onnx")
    with pytest.raises(tensorkiln.ModelError, match="cannot download hf://owner/repo/other"):
        check("hf://owner/repo/other")


@pytest.mark.parametrize("revision", ["v2", NEW, "refs%2Fpr%2F1"])
def test_a_revision(hub, revision):
    check(f"hf://owner/repo@{revision}/onnx/model.onnx", -WEIGHTS)
    assert names_folder(f"hf://owner/repo@{revision}")
    assert open_folder(f"owner/repo@{revision}").text("config.json") == NEW
    check(NAME)


def test_data_comes_from_its_models_commit_and_a_later_commit_is_followed(hub):
    hub.after_download = lambda: hub.refs.update(main=NEW)
    check(NAME)
    check(NAME, -WEIGHTS)


def test_what_was_downloaded_does_not_wait_for_a_silent_hub(hub, monkeypatch):
    check(NAME)
    open_folder("owner/repo")
    hub.is_silent = True
    monkeypatch.setattr(hub_names, "_PATIENCE_SECONDS", 0.01)
    check(NAME)
    monkeypatch.setattr(hub_names, "_PATIENCE_SECONDS", 1000)  # silence is remembered
    assert open_folder("owner/repo").text("config.json") == OLD
    assert Configs(NAME).read() == {}


@pytest.mark.parametrize("shared", [["weights"], ["model.onnx"], ["weights", "model.onnx"]])
def test_blobs_that_link_into_the_shared_store(hub, tmp_path, shared):
    check(NAME)
    snapshot = tmp_path / f"hub/models--owner--repo/snapshots/{OLD}/onnx"
    for number, file in enumerate(shared):
        blob, stored = (snapshot / file).resolve(), Path(f"blobs/0{number}/content")
        (tmp_path / "hub" / stored).parent.mkdir(parents=True)
        blob.rename(tmp_path / "hub" / stored)
        blob.symlink_to("../.." / stored)
    check(NAME)
    check(snapshot / "model.onnx")
