"""The right answers come from NumPy. MNN 3.6 gives the same for these layers, where it runs them."""

import numpy as np
import pytest
from support.mnn_cases import CASES, built

import tensorkiln


def assert_gives(model, feeds, wanted):
    results = model.run(feeds)
    assert list(results) == list(wanted)
    for name, want in wanted.items():
        assert results[name].dtype == ("i4" if want.dtype.kind == "i" else "f4"), name
        assert results[name].shape == want.shape, name
        np.testing.assert_allclose(results[name], want, rtol=0, atol=2e-6 * max(abs(want).max(), 1), err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_a_file_and_its_saved_model_give_the_right_answer(name, tmp_path):
    data, feeds, wanted = built(name)
    assert_gives(model := tensorkiln.load(data, backend="reference"), feeds, wanted)
    model.save(tmp_path / "model.kiln")
    assert_gives(tensorkiln.load(tmp_path / "model.kiln", backend="reference"), feeds, wanted)


@pytest.mark.parametrize("name", ["product_of_open_rows", "old_int8", "new_int8", "counted_loop", "tested_loop"])
def test_compiled(name):
    data, feeds, wanted = built(name)
    assert_gives(tensorkiln.load(data, threads=1), feeds, wanted)
