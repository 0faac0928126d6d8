"""ONNX exports: one layer of attention over embeddings, written in the two ways that exporters have."""

import numpy as np
import onnx

from support.checkpoints import chat_tokens, write_checkpoint

SIZE = 16
RANDOM = np.random.default_rng(0)
TABLE, PLACES, HEAD = (RANDOM.normal(size=(rows, SIZE)).astype(np.float32) for rows in (258, 640, 258))
HEAD[: ord("a")] = HEAD[ord("z") + 1 :] = 0
PRELUDE = """
<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
decoder (int64[b, new] input_ids, int64[b, total] attention_mask, int64[b, new] position_ids,
         float[b, 1, past, size] "past_key_values.0.key", float[b, 1, past, size] "past_key_values.0.value" EXTRA)
    => (float[b, 1, total, size] "present.0.value", float[b, 1, total, size] "present.0.key", float[b, new, 258] logits)
    <int64[1] one = {1}, int64 axis = {1}, int64 zero = {0}, float quarter = {0.25}, float lowest = {-1e30}> {
    words = Gather(table, input_ids)
    places = Gather(positions, position_ids)
    x = Add(words, places)
    width = Shape<start=1>(attention_mask)
    total = Squeeze(width)
    logits = MatMul(mixed, head)
"""
FUSED = """
    count = ReduceSum<keepdims=0>(attention_mask, one)
    last = Sub(count, one)
    last32 = Cast<to=6>(last)
    total32 = Cast<to=6>(total)
    mixed, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(
        places, x, words, "past_key_values.0.key", "past_key_values.0.value", last32, total32)
}"""
PLAIN = """
    key = Unsqueeze(x, one)
    value = Unsqueeze(words, one)
    "present.0.key" = Concat<axis=2>("past_key_values.0.key", key)
    "present.0.value" = Concat<axis=2>("past_key_values.0.value", value)
    keys = Squeeze("present.0.key", one)
    values = Squeeze("present.0.value", one)
    turned = Transpose<perm=[0, 2, 1]>(keys)
    products = MatMul(places, turned)
    scores = Mul(products, quarter)
    columns = Range(zero, total, axis)
    rows = Transpose<perm=[1, 0]>(position_ids)
    seen = LessOrEqual(columns, rows)
    masked = Where(seen, scores, lowest)
    weights = Softmax(masked)
    mixed = MatMul(weights, values)
}"""


def write_export(folder, body, file="model.onnx", extra=""):
    write_checkpoint(folder, head_dim=SIZE)
    (folder / "model.safetensors").unlink()
    model = onnx.parser.parse_model(PRELUDE.replace("EXTRA", extra) + body)
    for name, array in {"table": TABLE, "positions": PLACES, "head": HEAD.T}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    (folder / file).parent.mkdir(exist_ok=True)
    onnx.save(model, folder / file, save_as_external_data=True, location="weights.data")


def expected(text, count):
    tokens = chat_tokens(("u", text))
    for _ in range(count):
        weights = np.exp((TABLE[tokens] + PLACES[: len(tokens)]) @ PLACES[len(tokens) - 1].astype(float) / 4)
        tokens.append(int((HEAD @ (weights @ TABLE[tokens])).argmax()))
    return bytes(tokens[-count:]).decode()
