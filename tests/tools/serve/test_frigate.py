import json
import os
import signal
import socket
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from PIL import Image
from support.frigate import Client, detecting, ipc_endpoint
from support.media import MEDIA, needs_zoo, zoo_model
from support.onnx_models import make_model
from support.processes import status
from support.servers import wait_until

import tensorkiln
from tensorkiln.model.loading import Options
from tensorkiln.tools.serve.frigate.endpoint import Endpoint
from tensorkiln.tools.serve.frigate.kept import MOST_MODELS, KeptUploads
from tensorkiln.tools.serve.frigate.log import Log
from tensorkiln.tools.serve.frigate.models import Models

pytestmark = pytest.mark.skipif(os.name == "nt", reason="it needs Unix sockets and signals")

HEIGHT, WIDTH, CELLS = 64, 96, 8 * 12 + 4 * 6 + 2 * 3
FRAME = np.zeros((1, 3, HEIGHT, WIDTH), np.float32)
HEADER = {"shape": FRAME.shape, "dtype": "float32", "model_type": "yologeneric"}
CORNERS, CENTRED, FRACTIONS = [24, 8, 72, 40], [48, 24, 48, 32], [0.125, 0.25, 0.625, 0.75]
"""One box: from the left, by its centre, and as Frigate wants it."""
LIMIT = 5_000_000


def giving(*outputs, frame=FRAME, open_axes=(), **others):
    """A model whose outputs are these, plus the frame's mean."""
    nodes = [make_node("Cast", ["x"], ["real"], to=1), make_node("ReduceMean", ["real"], ["mean"], keepdims=0)]
    nodes += [make_node("Add", [f"c{at}", "mean"], [f"y{at}"]) for at in range(len(outputs))]
    constants = {f"c{at}": np.asarray(output, np.float32) for at, output in enumerate(outputs)}
    names = [f"y{at}" for at in range(len(outputs))]
    return make_model(nodes, {"x": frame, **others}, names, constants, open_axes={"x": open_axes})


def table(*found, cells=CELLS):
    """Of YOLOv8, from boxes with their classes and scores."""
    rows = np.zeros((cells, 4 + 30))
    rows[:, :4] = 40
    for row, (box, index, score) in zip(rows, found, strict=False):
        row[:4], row[4 + index] = box, score
    return rows.T[None]


def finding(index, **options):
    return giving(table((CENTRED, index, 0.9)), **options)


def assert_rows(rows, *expected):
    padded = np.zeros((20, 6))
    padded[: len(expected)] = np.reshape(expected, (-1, 6))
    np.testing.assert_allclose(rows, padded, rtol=0, atol=1e-5)


def assert_finds(client, index, frame=FRAME):
    assert_rows(client.detect(frame, "yologeneric"), [index, 0.9, *FRACTIONS])


@pytest.fixture(scope="module")
def server():
    with detecting("tcp://localhost:0", "--backend", "reference", "--max-upload-bytes", LIMIT) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.endpoint, model=finding(2)) as client:
        assert client.shake_hands()
        yield client


def yolox_grid():
    rows = np.zeros((1, CELLS, 5 + 3))
    rows[0, 8 * 12 + 6 + 2] = [1, 0.5, np.log(3), np.log(2), 0.9, 0, 0, 1]  # stride 16, row 1, column 2
    return rows


def yolov7_grids():
    grids = [np.zeros((3, 85, HEIGHT // stride, WIDTH // stride)) for stride in (8, 16, 32)]
    grids[0][2, [0, 1, 2, 3, 4, 7], 3, 6] = [0.25, 0.25, np.sqrt(48 / 40) / 2, np.sqrt(32 / 28) / 2, 0.9, 1]
    return [grid.reshape(1, 255, *grid.shape[2:]) for grid in grids]


TWICE = (CENTRED, 2, 0.8), (CENTRED, 2, 0.9), (CENTRED, 1, 0.39)
OUTPUTS = {
    "ssd": [[[FRACTIONS, FRACTIONS, FRACTIONS]], [[2, 1, 1]], [[0.9, 0.39, 0.8]], [2]],
    "yolox": [yolox_grid()],
    "yologeneric": [table(*TWICE)],
    "yologeneric transposed": [table(*TWICE).swapaxes(1, 2)],
    "yologeneric transposed, of no grid": [table(*TWICE, cells=50).swapaxes(1, 2)],
    "yologeneric in fractions": [table(*TWICE) / np.r_[WIDTH, HEIGHT, WIDTH, HEIGHT, [1] * 30][:, None]],
    "yologeneric of three heads": yolov7_grids(),
    "yologeneric of YOLO26": [[[[*CORNERS, 0.9, 2]] + [[0] * 6] * 299]],
    "yologeneric of YOLOv7, with suppression inside": [[[0, *CORNERS, 2, 0.9]]],
    "yolonas": [[[0, *CORNERS, 0.9, 2], [0, *CORNERS, 0.8, -1], [0, *CORNERS, 0.7, 1]]],
    "rfdetr": [
        [[[0.5, 0.375, 0.5, 0.5]] * 3],
        np.log([[[0.04, 0.02, 0.02, 0.9, 0.02], [0.96, 0.01, 0.01, 0.01, 0.01], [0.05, 0.05, 0.05, 0.8, 0.05]]]),
    ],
    "dfine": [[[2, 2, 1]], [[CORNERS] * 3], [[0.9, 0.8, 0.39]]],
}


@pytest.mark.parametrize("case", OUTPUTS)
def test_each_model_type(server, case):
    others = {"orig_target_sizes": np.zeros((1, 2), np.int64)} if case == "dfine" else {}
    with Client(server.endpoint, model=giving(*OUTPUTS[case], **others)) as client:
        assert client.shake_hands()
        assert_rows(client.detect(FRAME, case.split()[0]), [2, 0.9, *FRACTIONS])


def test_the_best_twenty_come_first(server):
    with Client(server.endpoint, model=giving(table(*((CENTRED, at, 0.5 + at / 100) for at in range(30))))) as client:
        assert client.shake_hands()
        assert_rows(client.detect(FRAME, "yologeneric"), *([at, 0.5 + at / 100, *FRACTIONS] for at in range(29, 9, -1)))


def test_boxes_that_overlap_by_over_four_tenths_are_one(server):
    found = (CENTRED, 2, 0.9), ([67.5, 24, 48, 32], 2, 0.8), ([27, 24, 48, 32], 2, 0.7)  # by 0.42 and 0.39
    with Client(server.endpoint, model=giving(table(*found))) as client:
        assert client.shake_hands()
        assert_rows(client.detect(FRAME, "yologeneric"), [2, 0.9, *FRACTIONS], [2, 0.7, 0.125, 3 / 96, 0.625, 51 / 96])


def test_an_open_size_is_the_frames(server):
    with Client(server.endpoint, model=finding(2, open_axes=[0, 2, 3])) as client:
        assert client.shake_hands()
        assert_finds(client, 2)
        doubled = np.zeros((1, 3, 2 * HEIGHT, 2 * WIDTH), np.float32)
        assert_rows(client.detect(doubled, "yologeneric"), [2, 0.9, *np.divide(FRACTIONS, 2)])


@pytest.mark.parametrize(("taken", "sent"), [("int8", np.uint8(128)), ("float16", np.float32(0))])
def test_types_that_frigate_lacks(server, taken, sent):
    with Client(server.endpoint, model=finding(2, frame=np.zeros((1, HEIGHT, WIDTH, 3), taken))) as client:
        assert client.shake_hands()
        assert_finds(client, 2, np.full((1, HEIGHT, WIDTH, 3), sent))


def test_each_connection_has_its_own_model_whatever_the_name(server, client):
    with Client(server.endpoint, model=finding(3)) as other:
        assert other.shake_hands()
        assert_finds(other, 3)
        assert_finds(client, 2)


def test_the_same_bytes_are_compiled_once(server):
    with Client(server.endpoint, "once.onnx", finding(4)) as client:
        assert client.shake_hands()
        assert client.shake_hands()
        assert client.uploads == 1
        client.connect()
        assert client.shake_hands()
        assert_finds(client, 4)
    assert server.log().count("'once.onnx' is ready") == 1


def test_a_connection_whose_model_was_dropped_is_made_to_send_it_again(server, client):
    for at in range(MOST_MODELS):
        with Client(server.endpoint, f"{at}.onnx", finding(10 + at)) as other:
            assert other.shake_hands()
    assert_rows(client.detect(FRAME, "yologeneric"))
    assert client.shake_hands()
    assert_finds(client, 2)


def test_a_name_is_no_path(server, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(finding(5))
    for name in (str(path), "../" * 20 + str(path), "a\0\x1b[2J\n", "x" * 3000):
        with Client(server.endpoint, name, finding(6)) as client:
            assert client.shake_hands()
            assert_finds(client, 6)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["model.onnx"], finding(5))
    assert "\x1b" not in server.log()


def test_uploads_that_are_refused(server, client):
    external = onnx.load_from_string(finding(2))
    onnx.external_data_helper.set_external_data(weights := external.graph.initializer[0], "README.md")
    weights.ClearField("raw_data")
    causes = {
        b"no model": "'bad.onnx' cannot be loaded",
        bytes(LIMIT + 1): f"--max-upload-bytes is {LIMIT}",
        external.SerializeToString(): "keeps data in 'README.md'",
        finding(2, extra=np.zeros(1)): "needs 'extra'",
    }
    for model, cause in causes.items():
        client.name, client.model = "bad.onnx", model
        assert not client.shake_hands()
        assert cause in server.log()
        assert_finds(client, 2)


def test_the_socket_drops_what_is_far_too_long_or_has_no_greeting(server, client):
    address = "127.0.0.1", int(server.endpoint.rpartition(":")[2])
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
    ready = b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03REQ"
    for sent in (greeting + ready + b"\x01\0\x02" + (1 << 28).to_bytes(8), b"POST / HTTP/1.1\r\n\r\n"):
        with socket.create_connection(address, 60) as raw, suppress(ConnectionResetError):
            raw.sendall(sent)
            assert len(raw.makefile("rb").read()) < 200  # it ends, after no more than the server's greeting
    assert_finds(client, 2)


def test_an_uploads_machine_code_is_never_trusted(tmp_path, monkeypatch):
    tensorkiln.load(finding(2)).save(saved := tmp_path / "model.kiln")
    monkeypatch.setattr("tensorkiln.model.loading.SavedCode", None)
    kept, log = KeptUploads(Endpoint.parse("ipc://unused")), Log(print, pytest.fail)
    with closing(Models(None, Options(trust_code=True), kept, log, bool)) as models:
        detector = models.get(models.upload("model.kiln", memoryview(saved.read_bytes()))).result()
    assert_rows(detector.detect(FRAME, "yologeneric"), [2, 0.9, *FRACTIONS])


def test_a_given_model_and_bad_frames(tmp_path):
    (path := tmp_path / "given.onnx").write_bytes(finding(7))
    body = FRAME.tobytes()
    bad = [
        ((b"\xff{", body), "not Frigate's JSON"),
        ((HEADER,), "but has 1"),
        ((HEADER, body[1:]), f"{len(body) - 1} bytes are not float32"),
        ((HEADER | {"dtype": "object"}, body), "the dtype is 'object'"),
        ((HEADER | {"shape": [-1, -3, HEIGHT, WIDTH]}, body), "not that of a picture"),
        ((HEADER | {"shape": [1, HEIGHT, WIDTH, 3]}, body), "input_tensor"),
        ((HEADER | {"model_type": "ssd"}, body), "is model_type ssd right"),
        ((HEADER | {"model_type": "other"}, body), "must be one of ssd, yolox"),
    ]
    with (
        ipc_endpoint() as endpoint,
        detecting(endpoint, path, "--backend", "reference") as server,
        Client(endpoint, "other.onnx", finding(2)) as client,
    ):
        assert_finds(client, 7)
        assert client.shake_hands()
        assert "asks for 'other.onnx'" in server.log()
        assert not client.upload()
        for request, cause in bad * 3:
            assert client.ask(*request) == bytes(480)
            assert server.log().count(cause) == 1
        for length in range(50):
            assert client.ask(HEADER, bytes(length)) == bytes(480)
        assert_rows(client.detect(FRAME + np.nan, "yologeneric"))
        assert status(["serve", "--frigate", endpoint]) == 1
        client.connect()
        assert_finds(client, 7)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait() == 0
        assert server.log().count("warning:") == 11
        assert server.log().endswith("66 more warnings were not shown\n")
        assert not os.path.lexists(endpoint.removeprefix("ipc://"))


def test_right_answers_through_restarts():
    def check_frames():
        for level in np.linspace(0, 0.05, 50, dtype=np.float32):
            box = np.add(FRACTIONS, level * np.array([0.5 / HEIGHT, 0.5 / WIDTH, 1.5 / HEIGHT, 1.5 / WIDTH]))
            assert_rows(client.detect(FRAME + level, "yologeneric"), [3, 0.9 + level, *box])

    small = FRAME[..., :32]
    with ipc_endpoint() as endpoint, Client(endpoint, model=finding(2)) as client:
        with detecting(endpoint):
            assert client.shake_hands()
            client.model = finding(3)
            client.connect()
            assert client.shake_hands()
            check_frames()
            for at in (4, 5):
                with Client(endpoint, f"{at}.onnx", finding(at, frame=small)) as other:
                    assert other.shake_hands()
        with detecting(endpoint) as server, Client(server.endpoint, "4.onnx", finding(4, frame=small), 0.01) as other:
            check_frames()
            assert client.uploads == 2
            assert other.detect(small, "yologeneric") is None  # two models fit
            other.frame_seconds = 60
            assert other.detect(small, "yologeneric")[0, 0] == 4


def test_a_damaged_kept_upload_is_left_out():
    kept = KeptUploads(Endpoint.parse("ipc://unused"))
    with closing(Models(None, Options("reference"), kept, Log(print, pytest.fail), bool)) as models:
        for at in range(MOST_MODELS + 1):
            models.get(models.upload(str(at), memoryview(finding(at)))).result()
    assert len(list(kept.read())) == MOST_MODELS
    for path in Path(os.environ["TENSORKILN_CACHE"]).rglob("*.upload"):
        path.write_bytes(path.read_bytes()[:-1])
    assert not list(kept.read())


SLOW = """
import os, time
from tensorkiln.tools.serve.frigate import models, protocol
protocol._PATIENCE_SECONDS, load = 0, models.Models._load
def slowly(self, name, *rest):
    while name.startswith("slow") and not os.path.exists(os.environ["GATE"]):
        time.sleep(0.01)
    return load(self, name, *rest)
models.Models._load = slowly
"""


def test_a_long_compilation_holds_up_no_handshake_frame_or_shutdown(tmp_path):
    def wait_for(client, index):
        wait_until(lambda: client.detect(FRAME, "yologeneric")[0, 0] == index)

    with (
        detecting("tcp://127.0.0.1:0", "--backend", "reference", prelude=SLOW, GATE=str(tmp_path / "gate")) as server,
        Client(server.endpoint, model=finding(2)) as client,
        Client(server.endpoint, "slow.onnx", finding(3)) as slow,
    ):
        assert client.shake_hands()
        wait_for(client, 2)
        assert slow.shake_hands()
        assert "'slow.onnx' is still compiling" in server.log()
        assert_rows(slow.detect(FRAME, "yologeneric"))
        assert_finds(client, 2)
        (tmp_path / "gate").touch()
        wait_for(slow, 3)
        (tmp_path / "gate").unlink()
        assert json.loads(slow.ask({"model_data": True, "model_name": "slower"}, finding(4)))["model_loaded"]
        server.process.terminate()
        assert server.process.wait() == 0


@needs_zoo
def test_the_zoos_ssd_finds_the_cat(server):
    frame = np.asarray(Image.open(MEDIA / "chelsea.png").convert("RGB").resize((300, 300)))[None]
    model = Path(zoo_model("ssd_mobilenet_v1_uint8")).read_bytes()
    with Client(server.endpoint, "cpu_model.tflite", model) as client:
        assert client.shake_hands()
        index, score, top, left, bottom, right = client.detect(frame, "ssd")[0]
    assert (index, score > 0.5) == (16, True)
    assert (bottom - top) * (right - left) > 0.5


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ([], 2, "at least one, or --frigate"),
        (["a.onnx", "--allow-remote"], 2, "only to --frigate"),
        (["--frigate", "tcp://127.0.0.1:0", "--token", "secret"], 2, "does not apply to --frigate"),
        (["--frigate", "tcp://127.0.0.1:0", "a.onnx", "b.onnx"], 2, "one, or none"),
        (["--frigate", "tcp://127.0.0.1:0", "missing.onnx"], 1, "missing.onnx"),
        (["--frigate", "tcp://127.0.0.1:0", "--backend", "other"], 1, "backend='other'"),
        (["--frigate", "tcp://127.0.0.1:65536"], 1, "is no endpoint"),
        (["--frigate", "detector"], 1, "is no endpoint"),
        (["--frigate", "ipc://notes.txt"], 1, "is no socket"),
        (["--frigate", "ipc://" + "x" * 200], 1, "cannot listen"),
    ],
)
def test_bad_command_lines(arguments, code, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert status(["serve", *arguments]) == code
    assert cause in capsys.readouterr().err
    assert notes.read_text() == "mine"


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "[::]"])
def test_other_machines_are_let_in_only_on_request(host, capsys, monkeypatch):
    served = []
    monkeypatch.setattr("tensorkiln.tools.serve.frigate.server.serve_frigate", lambda *given: served.append(given))
    assert (status(["serve", "--frigate", f"tcp://{host}:5555"]), served) == (1, [])
    assert "--allow-remote" in capsys.readouterr().err
    assert (status(["serve", "--frigate", f"tcp://{host}:5555", "--allow-remote"]), len(served)) == (0, 1)
    assert "warning: anyone who can reach" in capsys.readouterr().err
