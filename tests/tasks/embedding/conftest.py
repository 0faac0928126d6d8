import pytest
from support.encoders import write_embedder, write_reranker

import tensorkiln


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def embedder(folder):
    return tensorkiln.load_embedder(folder, threads=2)


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return tensorkiln.load_reranker(write_reranker(tmp_path_factory.mktemp("reranker")), backend="reference")
