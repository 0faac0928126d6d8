"""Qwen3: each head of the queries and keys is normalised."""

from __future__ import annotations

from typing import ClassVar

from tensorkiln.tasks.text.families import Size
from tensorkiln.tasks.text.families.qwen2 import Qwen


class Qwen3(Qwen, kw_only=True):
    head_dim: Size | None = 128

    head_norms: ClassVar[tuple[str, ...]] = ("q_norm", "k_norm")
