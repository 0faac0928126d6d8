"""Whisper, from a window's samples and some tokens to the next token's logits, and that program's two halves."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import FLOAT16, FLOAT32, INT64, Array
from tensorkiln.ops.paged import PAGE
from tensorkiln.tasks.speech import ports
from tensorkiln.tasks.speech.sources import Whisper
from tensorkiln.tasks.text.checkpoint import Checkpoint
from tensorkiln.tasks.text.network import Network

_EPSILON = 1e-5
_QUIETEST, _DECADES = 1e-10, 8.0
"""The least power, and how far below a window's loudest the spectrogram reaches."""


def build_program(config: Whisper, checkpoint: Checkpoint, format: str | None) -> Program:
    with NativeBuilder(Graph()).active() as build:
        net = _Whisper(build, checkpoint, format, config)
        logits = net.decoded(net.encoded(net.spectrogram()))
        return net.program({Port(ports.LOGITS, FLOAT32, (1, 1, config.vocab_size)): logits, **net.written})


def listening_half(program: Program) -> Program:
    """It takes the samples and the pools of the sound, and fills those."""
    return _with_outputs(
        program, [port for port in program.outputs if port.name.startswith(ports.WRITTEN + ports.HEARD)]
    )


def writing_half(program: Program) -> Program:
    """It takes tokens and all pools, and gives logits and the pools of the text."""
    heard = [port for port in program.outputs if port.name.startswith(ports.WRITTEN + ports.HEARD)]
    for port in heard:
        program.tensors[port.name].replace_with(program.tensors[port.name.removeprefix(ports.WRITTEN)])
    return _with_outputs(program, [port for port in program.outputs if port not in heard])


def _with_outputs(program: Program, outputs: list[Port]) -> Program:
    (graph := program.graph).set_outputs([program.tensors[port.name] for port in outputs])
    graph.remove_dead_nodes()
    used = {port: value for port, value in zip(program.inputs, graph.inputs, strict=True) if value.users}
    graph.inputs[:], program.inputs, program.outputs = used.values(), list(used), outputs
    pools = {ports.WRITTEN + port.name: place for place, port in enumerate(used)}
    program.donations = {place: pools[port.name] for place, port in enumerate(outputs) if port.name in pools}
    return program


def mel_filters(count: int) -> Array:
    """[filters, bins]: triangles of equal area on Slaney's scale, which is linear up to 1 kHz, its 15th mel."""
    step = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(ports.RATE / 2 / 1000) / step, count + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    bins, corners = np.fft.rfftfreq(ports.FRAME, 1 / ports.RATE), np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(bins, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners], FLOAT32)


class _Whisper(Network):
    def __init__(self, build: NativeBuilder, checkpoint: Checkpoint, format: str | None, config: Whisper) -> None:
        """Keys and values have 16 bits where the weights have fewer."""
        super().__init__(build, checkpoint, format)
        self.config, self.width, self.pool_type = config, config.d_model, FLOAT16 if format else FLOAT32
        self.written: dict[Port, Value] = {}

    def spectrogram(self) -> Value:
        """[1, frames, mels]."""
        build, length = self.build, self.config.max_source_positions * ports.TICK
        build.origin, samples = "spectrogram", self.input(Port(ports.SAMPLES, FLOAT32, (1, length)))
        padded = build("pad", samples, 0.0, *[ports.FRAME // 2] * 2, mode="reflect")
        window = np.hanning(ports.FRAME + 1)[:-1].astype(FLOAT32)
        waves = build(
            "stft", build("narrow", padded, 0, length + ports.FRAME - ports.HOP, axis=1), window, step=ports.HOP
        )
        waves = self.reshaped(waves, 2, -1)
        mels = build("linear", waves * waves, mel_filters(self.config.num_mel_bins).repeat(2, 1))
        levels = build("log", build("maximum", mels, _QUIETEST)) * (1 / math.log(10))
        return (
            build("maximum", levels, build("reduce", levels, combiner="maximum", axes=(1, 2)) - _DECADES) + 4.0
        ) / 4.0

    def encoded(self, mels: Value) -> Value:
        build, config, width = self.build, self.config, self.width
        x, length = build("transpose", mels, axes=(0, 2, 1)), config.max_source_positions
        for stride, depth in ((1, config.num_mel_bins), (2, width)):
            build.origin = module = f"model.encoder.conv{stride}"
            operands = self.floats(f"{module}.weight", width, depth, 3), self.floats(f"{module}.bias", width)
            x = build("gelu", build("conv", x, *operands, strides=(stride,), dilations=(1,), padding=(1, 1), groups=1))
        x = build("transpose", x, axes=(0, 2, 1)) + self.floats("model.encoder.embed_positions.weight", length, width)
        heads, bounds = config.encoder_attention_heads, np.array([0, length], INT64)
        for layer in range(config.encoder_layers):
            module = f"model.encoder.layers.{layer}"
            projections = self._project(self._norm(x, f"{module}.self_attn_layer_norm"), f"{module}.self_attn", "qkv")
            x = x + self._out(
                build("ragged_attention", *projections, bounds, heads=heads, key_heads=heads), f"{module}.self_attn"
            )
            x = x + self._feed_forward(x, module, config.encoder_ffn_dim)
        return self._norm(x, "model.encoder.layer_norm")

    def decoded(self, heard: Value) -> Value:
        build, config, width = self.build, self.config, self.width
        tokens, positions = (
            self.input(Port(ports.TOKENS, INT64, (1, "new"))),
            self.input(Port(ports.POSITIONS, INT64, ("new",))),
        )
        head = table = self.table("model.decoder.embed_tokens", config.vocab_size, width)
        if not config.tie_word_embeddings:
            head = self.table("proj_out", config.vocab_size, width)
        self.checkpoint.skip(r"proj_out\.weight")
        x = self.embedded(tokens, table, width)
        x = x + self.looked_up(positions, "model.decoder.embed_positions", config.max_target_positions, width)
        paging = np.arange(-(-config.max_target_positions // PAGE), dtype=INT64)[None], positions * 0, positions
        for layer in range(config.decoder_layers):
            module = f"model.decoder.layers.{layer}"
            x = x + self._self_attention(
                self._norm(x, f"{module}.self_attn_layer_norm"), f"{module}.self_attn", layer, paging
            )
            if layer == config.decoder_layers - 1:
                x = build("narrow", x, build("size", x, axis=1) - 1, 1, axis=1)
            x = x + self._cross_attention(
                self._norm(x, f"{module}.encoder_attn_layer_norm"), f"{module}.encoder_attn", layer, heard
            )
            x = x + self._feed_forward(x, module, config.decoder_ffn_dim)
        x = self._norm(x, "model.decoder.layer_norm")
        build.origin = "proj_out"
        return self.product(x, head)

    def _self_attention(self, x: Value, module: str, layer: int, paging: Sequence[Value | Array]) -> Value:
        pool, port = self._pool(f"{ports.SAID}.{layer}", self.config.max_target_positions)
        operands = *self._project(x, module, "qkv"), pool, *paging
        mixed, self.written[port] = self.build.add(
            "paged_attention", *operands, count=2, key_heads=self.config.decoder_attention_heads
        )
        return self._out(mixed, module)

    def _cross_attention(self, x: Value, module: str, layer: int, heard: Value) -> Value:
        pool, port = self._pool(f"{ports.HEARD}.{layer}", length := self.config.max_source_positions)
        self.written[port] = self.build("fill_pages", pool, *self._project(heard, module, "kv"))
        [queries] = self._project(x, module, "q")
        return self._out(self.build("paged_cross_attention", queries, self.written[port], length), module)

    def _pool(self, name: str, positions: int) -> tuple[Value, Port]:
        """With the port of the output that it becomes."""
        heads = self.config.decoder_attention_heads
        shape = -(-positions // PAGE), heads, 2, PAGE * self.width // heads
        return self.input(Port(name, self.pool_type, shape)), Port(ports.WRITTEN + name, self.pool_type, shape)

    def _project(self, x: Value, module: str, parts: str) -> list[Value]:
        """Keys have no bias."""
        names, width = [f"{module}.{part}_proj" for part in parts], self.width
        biases = [
            np.zeros(width, FLOAT32) if name.endswith("k_proj") else self.floats(f"{name}.bias", width)
            for name in names
        ]
        return self.projections(
            x, {name: self.checkpoint.take(f"{name}.weight", width, width) for name in names}, biases
        )

    def _out(self, x: Value, module: str) -> Value:
        return self.linear(x, f"{module}.out_proj", self.width, self.width, bias=True)

    def _norm(self, x: Value, module: str) -> Value:
        return self.layer_norm(x, module, self.width, _EPSILON)

    def _feed_forward(self, x: Value, module: str, inner: int) -> Value:
        x = self.linear(self._norm(x, f"{module}.final_layer_norm"), f"{module}.fc1", self.width, inner, bias=True)
        return self.linear(
            self.activated(x, self.config.activation_function), f"{module}.fc2", inner, self.width, bias=True
        )
