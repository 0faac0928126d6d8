"""An embedder as OpenAI's embeddings, and a reranker as Cohere's and Jina's."""

from __future__ import annotations

import base64
import secrets
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from starlette.requests import Request

from tensorkiln.ir.types import FLOAT32
from tensorkiln.system.deadlines import check_interpreter_deadline
from tensorkiln.tasks.embedding.models import Embedder, Encoder
from tensorkiln.tools.serve.embedding_messages import Asked, Embed, Rerank, read_embed_request, read_rerank_request
from tensorkiln.tools.serve.encoder_runner import EncoderRunner, Results
from tensorkiln.tools.serve.long_json import LONG_BYTES
from tensorkiln.tools.serve.metrics import Metrics
from tensorkiln.tools.serve.offloading import WRITER
from tensorkiln.tools.serve.responses import PacedResponse, to_json
from tensorkiln.tools.serve.tensors import bytes_held
from tensorkiln.tools.serve.v1 import Call, Served

_ITEM_BYTES = 128
_Asked = TypeVar("_Asked", bound=Asked)


class _ServedEncoder(Served[_Asked]):
    def __init__(self, name: str, encoder: Encoder, metrics: Metrics, most_requests: int, timeout: float) -> None:
        self.name, self.most_tokens, self._encoder = name, encoder.max_tokens, encoder
        self._runner = EncoderRunner(name, encoder, metrics, most_requests, timeout)

    def close(self) -> None:
        self._runner.close()

    async def _run(self, asked: Asked, texts: Sequence[str], query: str | None, call: Call) -> Results:
        prompt = self._encoder.choose_prompt(asked.prompt, asked.prompt_name)
        rows = len(texts) * self._encoder.passes.width * FLOAT32.itemsize
        call.ticket.hold_request(sum(map(sys.getsizeof, (prompt, query, *texts))) + rows)
        return await self._runner.run(texts, prompt, query)

    async def _respond(
        self, call: Call, results: Results, heading: dict[str, Any], key: str, items: Iterable[bytes], size: int
    ) -> None:
        """The items become the list under the `key`. `size` is about what they hold until then."""
        tokens, cut = results.tokens, sum(results.are_cut)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "truncated_texts": cut}

        def write() -> PacedResponse:
            text = bytearray(to_json(heading | {"model": self.name, "usage": usage, key: []}).removesuffix(b"]}"))
            for at, item in enumerate(items):
                check_interpreter_deadline()
                text += b"," + item if at else item
            text += b"]}"
            return PacedResponse([memoryview(text)], "application/json")

        call.ticket.hold_answer(size := size + _ITEM_BYTES * len(results.rows))
        response = await WRITER.run(write, is_long=size > LONG_BYTES)
        call.ticket.hold_answer(max(size, response.size), is_owed=True)
        await call.respond(response)


class ServedEmbedder(_ServedEncoder[Embed]):
    kind = "embedder"
    _encoder: Embedder

    @staticmethod
    def read(request: Request, body: bytearray) -> Embed:
        return read_embed_request(body)

    async def answer(self, asked: Embed, call: Call) -> None:
        self._encoder.check_dimensions(asked.dimensions)
        results = await self._run(asked, asked.input, None, call)
        asked.input.clear()
        is_binary = asked.encoding_format == "base64"

        def items() -> Iterator[bytes]:
            for at, row in enumerate(self._encoder.fitted(results.rows, asked.dimensions, asked.normalize)):
                vector = base64.b64encode(row.astype("<f4").tobytes()).decode() if is_binary else row.tolist()
                item = {"object": "embedding", "index": at, "embedding": vector, "truncated": results.are_cut[at]}
                yield msgspec.json.encode(item)

        kept = results.rows[:, : asked.dimensions]
        size = results.rows.nbytes + (kept.nbytes * 4 // 3 if is_binary else bytes_held(kept, as_json=True))
        await self._respond(call, results, {"object": "list"}, "data", items(), size)


class ServedReranker(_ServedEncoder[Rerank]):
    kind = "reranker"

    @staticmethod
    def read(request: Request, body: bytearray) -> Rerank:
        return read_rerank_request(body)

    async def answer(self, asked: Rerank, call: Call) -> None:
        results = await self._run(asked, asked.documents, asked.query, call)
        best: list[int] = np.argsort(-results.rows[:, 0], kind="stable")[: asked.top_n].tolist()
        texts = {at: asked.documents[at] for at in best if asked.return_documents}
        asked.documents.clear()

        def items() -> Iterator[bytes]:
            for at in best:
                item = {"index": at, "relevance_score": results.rows.item(at), "truncated": results.are_cut[at]}
                yield msgspec.json.encode(item | ({"document": {"text": texts[at]}} if texts else {}))

        size = 3 * sum(map(sys.getsizeof, texts.values()))  # as they are, and as UTF-8
        await self._respond(call, results, {"id": f"rerank-{secrets.token_hex(12)}"}, "results", items(), size)
