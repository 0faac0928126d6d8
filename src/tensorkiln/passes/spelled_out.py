"""Attention as the products and the softmax that it stands for, where a backend has no kernel for the whole."""

import math

from tensorkiln import compose
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import BOOL
from tensorkiln.ops.matmul import Attention
from tensorkiln.passes.driver import RulePass, rule


@rule(Attention)
def attention_by_products(operator: Attention, queries: Value, keys: Value, values: Value, *terms: Value) -> Value:
    scores = compose.matmul(queries, keys) * operator.scale
    for term in terms:
        scores = compose.where(term, operator.fill, scores) if term.dtype == BOOL else scores + term
    if operator.causal:
        count, positions = scores.shape[-2:]
        last_seen = compose.reshape(compose.iota(count), (count, 1)) + (positions - count)
        scores = compose.where(compose.iota(positions) <= last_seen, scores, -math.inf)
    weights = compose.softmax(scores, -1)
    if operator.zeroes_invalid_rows:
        weights = compose.where(compose.elementwise("equal", weights, weights), weights, 0)
    return compose.matmul(weights, values)


SPELLED_OUT = RulePass("spell-out", [attention_by_products], required=True)
