"""Builds an encoder's program, from tokens to a row for each text."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import FLOAT32
from tensorkiln.tasks.embedding import ports
from tensorkiln.tasks.embedding.families import Encoder
from tensorkiln.tasks.embedding.families.qwen3 import Qwen3Encoder
from tensorkiln.tasks.embedding.packed import Packed
from tensorkiln.tasks.embedding.pipeline import (
    Dense,
    LayerNorm,
    LogitScore,
    Normalize,
    Pipeline,
    Pooling,
    activation_named,
)
from tensorkiln.tasks.text.checkpoint import Checkpoint
from tensorkiln.tasks.text.ports import LOGITS, MASK, POSITIONS

_RESULT = Port(ports.RESULT, FLOAT32, ("texts", "width"))
_STATES = ("last_hidden_state", "token_embeddings")
_UNUSED_HEADS = r"(cls|lm_head|vocab_\w+|qa_outputs|classifier|pre_classifier|head|decoder|score)\..*"
_DYNAMIC_QUANTIZERS = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul"}


def build_checkpoint(family: Encoder, pipeline: Pipeline, checkpoint: Checkpoint, format: str | None) -> Program:
    with NativeBuilder(Graph()).active() as build:
        x = family.states(net := Packed(build, checkpoint, format))
        if pipeline.task == "sequence-classification":
            x = family.classified(net, x)
        elif isinstance(score := pipeline.steps[0], LogitScore):
            if not isinstance(family, Qwen3Encoder):
                raise UnsupportedError("of the families that are supported, only Qwen3 scores by a token's logit")
            weights = family.head_row(net, score.true_token_id)
            weights -= 0 if score.false_token_id is None else family.head_row(net, score.false_token_id)
            x = build("linear", net.pooled(x, ("lasttoken",)), weights[None])
        checkpoint.skip(_UNUSED_HEADS)
        return net.program({_RESULT: _after_transformer(net, x, pipeline)})


def extend_export(program: Program, pipeline: Pipeline, checkpoint: Checkpoint, head_size: int | None) -> Program:
    """It takes texts of one length, which need no padding either. The `checkpoint` has the later steps' weights."""
    graph, declared = program.graph, dict(zip(program.graph.inputs, program.inputs, strict=True))
    outputs = {port.name: value for port, value in zip(program.outputs, graph.outputs, strict=True)}
    tokens = next((port for port in program.inputs if port.name == ports.TOKENS), None)
    if (
        not tokens
        or len(shape := tokens.shape or "ab") != 2
        or isinstance(shape[1], int)
        or shape[0] not in (1, str(shape[0]))
    ):
        raise UnsupportedError(f"the export needs an input {ports.TOKENS} for a batch of texts of any length")
    is_alone = shape[0] == 1 or any(node.operator.name in _DYNAMIC_QUANTIZERS for node in graph)  # one scale a batch
    with NativeBuilder(graph, next(iter(graph))).active() as build:
        net = Packed(build, checkpoint, None, (1 if is_alone else "texts", "length"))
        for value, port in declared.items():
            value.replace_with(build("cast", _export_input(net, port, head_size), dtype=np.dtype(port.dtype).name))
        build.before, wanted = None, _STATES if pipeline.task == "feature-extraction" else (LOGITS,)
        if not (found := [name for name in wanted if name in outputs]):
            raise UnsupportedError(f"the export has no output {' or '.join(wanted)}, but {', '.join(outputs)}")
        x = build("cast", outputs[found[0]], dtype="float32")
        if pipeline.task == "feature-extraction":
            x = build("reshape", x, 1, -1, build("size", x, axis=2))
        elif pipeline.steps and isinstance(score := pipeline.steps[0], LogitScore):
            last = build("gather", x, build("size", x, axis=1) - 1, axis=1)
            x = build("narrow", last, score.true_token_id, 1, axis=1)
            x = x if score.false_token_id is None else x - build("narrow", last, score.false_token_id, 1, axis=1)
        graph.set_outputs([_after_transformer(net, x, pipeline)])
        graph.remove_dead_nodes()
        graph.inputs[:] = [value for value in graph.inputs if value not in declared]
        own = net.program({_RESULT: graph.outputs[0]})
    return replace(own, sources=[*program.sources, *own.sources], release_source=program.release_source)


def _export_input(net: Packed, port: Port, head_size: int | None) -> Value:
    build, sizes = net.build, [net.build("size", net.tokens, axis=axis) for axis in range(2)]
    if port.name in (ports.TOKENS, ports.TYPES):
        return net.tokens if port.name == ports.TOKENS else net.types
    if port.name in (MASK, POSITIONS):
        return build("expand", 1 if port.name == MASK else build("iota", sizes[1]), *sizes)
    match port.shape:
        case (_, int(heads), str(), size) if re.fullmatch(r"past_key_values\.\d+\.(key|value)", port.name):
            return build("expand", 0.0, sizes[0], heads, 0, size if isinstance(size, int) else head_size or 0)
    raise UnsupportedError(f"the export has the input {port.name!r}, which no tokenizer gives")


def _after_transformer(net: Packed, x: Value, pipeline: Pipeline) -> Value:
    build = net.build
    for step in pipeline.steps:
        match step:
            case Pooling():
                x = net.pooled(x, step.pooling_mode)
            case Dense():
                sizes = step.in_features, step.out_features
                y = _activated(
                    net,
                    net.dense(x, f"{step.path}.linear", *sizes, bias=step.bias),
                    activation_named(step.activation_function),
                )
                if step.use_residual:
                    y = y + (x if sizes[0] == sizes[1] else net.dense(x, f"{step.path}.residual", *sizes, bias=False))
                x = y
            case LayerNorm():
                x = net.layer_norm(x, f"{step.path}.norm", step.dimension, 1e-5)
            case Normalize():
                x = x / build("maximum", build("sqrt", build("reduce", x * x, combiner="add", axes=(1,))), 1e-12)
    x = _activated(net, x, pipeline.activation)
    return build("slice", x, 0, pipeline.dimensions, axis=1) if pipeline.dimensions else x


def _activated(net: Packed, x: Value, activation: str | None) -> Value:
    return net.activated(x, activation) if activation else x
