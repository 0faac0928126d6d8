"""The routes of the Open Inference Protocol, version 2."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tensorkiln.ir.program import Port
from tensorkiln.ir.types import Array
from tensorkiln.tools.serve.admission import Ticket
from tensorkiln.tools.serve.bodies import read_body
from tensorkiln.tools.serve.messages import JSON_LENGTH_HEADER, VERSION, Inference, Interface
from tensorkiln.tools.serve.offloading import READER, WRITER
from tensorkiln.tools.serve.responses import json_response
from tensorkiln.tools.serve.runner import Runner
from tensorkiln.tools.serve.sequences import Sequences
from tensorkiln.tools.serve.service import Service
from tensorkiln.tools.serve.tensors import DATATYPES, bytes_held

_PLATFORM = "tensorkiln"


class _Endpoint:
    def __init__(self, service: Service, runner: Runner) -> None:
        self.runner, self.interface = runner, Interface(runner.name, runner.model)
        self.admission, self.sequences = service.admission(runner.name), Sequences(runner.new_state)

    async def read(self, request: Request, limit: int, ticket: Ticket) -> Inference:
        given = await read_body(request, limit, ticket), request.headers.get(JSON_LENGTH_HEADER)
        is_long = self.interface.is_long_to_read(*given)
        inference = await READER.run(lambda: self.interface.read_request(*given), is_long=is_long)
        ticket.hold_request(sum(map(bytes_held, inference.feeds.values())))
        return inference

    async def write(self, inference: Inference, results: Mapping[str, Array], ticket: Ticket) -> Response:
        size = sum(bytes_held(array, as_json=not inference.outputs[name]) for name, array in results.items())
        ticket.hold_answer(size, is_owed=inference.step is not None)  # a sequence's state has moved on
        is_long = inference.is_long_to_write(results)
        response = await WRITER.run(lambda: self.interface.write_response(inference, results), is_long=is_long)
        ticket.hold_answer(response.size, is_owed=True)
        return response


def v2_routes(service: Service, runners: Sequence[Runner]) -> list[Route]:
    """A name in a path is only ever a key of the models that the server started with."""
    endpoints = {runner.name: _Endpoint(service, runner) for runner in runners}
    server = {"name": _PLATFORM, "version": version("tensorkiln"), "extensions": ["binary_tensor_data", "sequence"]}

    def find(request: Request) -> _Endpoint:
        name, wanted = request.path_params["name"], request.path_params.get("version", VERSION)
        if name not in endpoints:
            others = ", ".join(map(repr, endpoints)) or "only the models at /v1/models"
            raise HTTPException(404, f"there is no model {name!r}: the server has {others}")
        if wanted != VERSION:
            raise HTTPException(404, f"model {name!r} has no version {wanted!r}: its only one is {VERSION}")
        return endpoints[name]

    async def infer(request: Request) -> Response:
        endpoint = find(request)
        ticket = endpoint.admission.admit(request)
        inference = await endpoint.read(request, service.most_body_bytes, ticket)
        with endpoint.sequences.state_for(inference.step) as state:
            results = inference.chosen(await endpoint.runner.run(inference.feeds, state))
        inference.feeds.clear()
        return await endpoint.write(inference, results, ticket)

    async def readiness(request: Request) -> Response:
        return json_response({"name": find(request).runner.name, "ready": True})

    async def metadata(request: Request) -> Response:
        return json_response(_metadata(find(request).interface))

    async def configuration(request: Request) -> Response:
        return json_response(_configuration(find(request).interface))

    async def server_metadata(request: Request) -> Response:
        return json_response(server)

    async def index(request: Request) -> Response:
        return json_response([{"name": name, "version": VERSION, "state": "READY"} for name in endpoints])

    async def change_models(request: Request) -> Response:
        raise HTTPException(403, "the server has the models that it was started with, and loads or unloads none")

    models = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
    return [
        *(Route(f"{model}/infer", infer, methods=["POST"]) for model in models),
        *(Route(f"{model}/ready", readiness) for model in models),
        *(Route(f"{model}/config", configuration) for model in models),
        *(Route(model, metadata) for model in models),
        Route("/v2", server_metadata),
        Route("/v2/repository/index", index, methods=["POST"]),
        Route("/v2/repository/models/{rest:path}", change_models, methods=["POST"]),
    ]


def _tensor_metadata(port: Port) -> dict[str, Any]:
    """The protocol has no way to say that a rank or a type is unknown."""
    shape = [-1] if port.shape is None else [size if isinstance(size, int) else -1 for size in port.shape]
    return {"name": port.name, "datatype": DATATYPES.get(port.dtype, "INVALID"), "shape": shape}


def _metadata(interface: Interface) -> dict[str, Any]:
    inputs, outputs = (list(map(_tensor_metadata, side.values())) for side in (interface.inputs, interface.outputs))
    return {"name": interface.name, "versions": [VERSION], "platform": _PLATFORM, "inputs": inputs, "outputs": outputs}


def _configuration(interface: Interface) -> dict[str, Any]:
    """The same in Triton's terms, where a `max_batch_size` of 0 says that `dims` has every axis."""

    def described(port: Port) -> dict[str, Any]:
        name, datatype, shape = _tensor_metadata(port).values()
        return {"name": name, "data_type": "TYPE_" + datatype.replace("BYTES", "STRING"), "dims": shape}

    inputs, outputs = (list(map(described, side.values())) for side in (interface.inputs, interface.outputs))
    return {"name": interface.name, "platform": _PLATFORM, "max_batch_size": 0, "input": inputs, "output": outputs}
