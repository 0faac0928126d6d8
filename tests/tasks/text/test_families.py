"""Each family against the stored answers of transformers. `tests/compat/torch` compiles them all, and asks it anew."""

import pytest
from support.families import CASES, assert_answers, sample, write_family

from tensorkiln import load_language_model


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_gives_the_answers_of_transformers(case, tmp_path):
    write_family(tmp_path, CASES[case], sample(case)["shapes"])
    assert_answers(load_language_model(tmp_path, backend="reference"), sample(case))
