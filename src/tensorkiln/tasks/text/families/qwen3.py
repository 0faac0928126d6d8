"""Qwen3: each head of the queries and keys is normalised."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from tensorkiln.tasks.text.families import Size
from tensorkiln.tasks.text.families.qwen2 import Qwen

if TYPE_CHECKING:
    pass


class Qwen3(Qwen, kw_only=True):
    head_dim: Size | None = 128

    head_norms: ClassVar[tuple[str, ...]] = ("q_norm", "k_norm")
