"""Models of the Hugging Face hub."""

import pytest
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache


def skip_unless_available(repository, *files):
    """Asks for metadata, since a download would try again for half a minute."""
    for file in files:
        try:
            try_to_load_from_cache(repository, file) or get_hf_file_metadata(hf_hub_url(repository, file), timeout=30)
        except Exception as error:  # of whichever HTTP library the hub's client uses
            pytest.skip(f"cannot download {repository}: {error}")
