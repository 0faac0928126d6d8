"""`tensorkiln cache`."""

import json
from typing import Annotated

import typer

from tensorkiln.cli.options import AsJson
from tensorkiln.storage.cache import Cache


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every compiled model.")] = False,
    as_json: AsJson = False,
) -> None:
    """Shows, or clears, the cache of compiled models."""
    folder = Cache.from_environment()
    if clear:
        folder.shrink(0)
    sizes = [status.st_size for _, status in folder.entries()]
    if as_json:
        print(
            json.dumps(
                {"folder": str(folder.folder), "entries": len(sizes), "bytes": sum(sizes), "limit": folder.limit}
            )
        )
    else:
        print(f"{folder.folder}: {len(sizes)} entries, {sum(sizes) / 1e6:,.1f} of at most {folder.limit / 1e6:,.0f} MB")
