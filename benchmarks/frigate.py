"""Plays Frigate against `tensorkiln serve --frigate`, restarts either side now and then, and prints the figures.

The model is YOLOX, or an SSD in TFLite. Each answer is compared with ONNX Runtime's or LiteRT's outputs, decoded here.
The exit status is 1 if an answer is wrong, or if a server that is up takes over Frigate's 200 ms.
"""

import argparse
import signal
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.frigate import Client, detecting, ipc_endpoint

FRAME_SECONDS, LEAST_SCORE, MOST_OVERLAP = 0.2, 0.4, 0.4
RESTARTS = ("Frigate", "server, killed between frames", "Frigate", "server, stopped while frames come")


def overlap(one: np.ndarray, other: np.ndarray) -> float:
    shared = np.prod((np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])).clip(0))
    return shared / (np.prod(one[2:] - one[:2]) + np.prod(other[2:] - other[:2]) - shared)


def yolox_case(path: Path, photo: Image.Image) -> tuple[np.ndarray, list]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    side = (port := session.get_inputs()[0]).shape[2]
    tensor = np.asarray(photo.resize((side, side)), np.float32)[None, ..., ::-1].transpose(0, 3, 1, 2).copy()
    cells = [(y, x, stride) for stride in (8, 16, 32) for y in range(side // stride) for x in range(side // stride)]
    found, kept = [], []
    for (y, x, stride), row in zip(cells, session.run(None, {port.name: tensor})[0][0], strict=True):
        if (score := row[4] * row[5:].max()) >= LEAST_SCORE:
            centre, half = np.array([y + row[1], x + row[0]]), np.exp(row[[3, 2]]) / 2
            found.append(np.r_[row[5:].argmax(), score, np.r_[centre - half, centre + half] * stride / side])
    for row in sorted(found, key=lambda row: -row[1]):
        if all(row[0] != other[0] or overlap(row[2:], other[2:]) <= MOST_OVERLAP for other in kept):
            kept.append(row)
    return tensor, kept


def ssd_case(path: Path, photo: Image.Image) -> tuple[np.ndarray, list]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    [port] = interpreter.get_input_details()
    interpreter.set_tensor(port["index"], tensor := np.asarray(photo.resize(tuple(port["shape"][1:3])))[None])
    interpreter.invoke()
    boxes, classes, scores, _ = (interpreter.get_tensor(each["index"])[0] for each in interpreter.get_output_details())
    return tensor, list(np.column_stack([classes, scores, boxes])[scores >= LEAST_SCORE])


def is_right(rows: np.ndarray, expected: list, tolerance: float) -> bool:
    """A box whose score is within the tolerance of the threshold may be there or not."""

    def covers(some: np.ndarray, others: np.ndarray) -> bool:
        sure = others[others[:, 1] > LEAST_SCORE + tolerance]
        return all((np.abs(some - row).max(1) <= tolerance).any() for row in sure)

    wanted = np.reshape(expected, (-1, 6))
    wanted[:, 2:] = wanted[:, 2:].clip(0, 1)
    return covers(rows, wanted) and covers(wanted, rows) and bool((np.diff(rows[:, 1]) <= 0).all())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("photos", nargs="+")
    parser.add_argument("--frames", type=int, default=10_000)
    arguments = parser.parse_args()
    is_ssd = arguments.model.suffix == ".tflite"
    model_type, make_case, tolerance = ("ssd", ssd_case, 0.04) if is_ssd else ("yolox", yolox_case, 1e-3)
    cases = [make_case(arguments.model, Image.open(photo).convert("RGB")) for photo in arguments.photos]
    seconds, firsts, wrong, lost, late = [], [], 0, 0, 0
    with ipc_endpoint() as endpoint, tempfile.TemporaryDirectory() as cache, ExitStack() as running:
        server = running.enter_context(detecting(endpoint, TENSORKILN_CACHE=cache))
        client = Client(server.endpoint, arguments.model.name, arguments.model.read_bytes(), FRAME_SECONDS)
        for event in ("start", *RESTARTS):
            start = time.perf_counter()
            if event.startswith("server"):
                server.process.send_signal(signal.SIGKILL if "killed" in event else signal.SIGTERM)
                server.process.wait()
                server = running.enter_context(detecting(endpoint, TENSORKILN_CACHE=cache))
                if "killed" in event:
                    assert server.endpoint
                else:
                    lost += client.detect(cases[0][0], model_type) is None
            else:
                client.connect()
                assert client.shake_hands()
            ready, first = time.perf_counter() - start, len(seconds)
            while len(seconds) - first < arguments.frames // (len(RESTARTS) + 1):
                (tensor, expected), start = cases[len(seconds) % len(cases)], time.perf_counter()
                if (rows := client.detect(tensor, model_type)) is None:
                    late += 1
                    continue
                seconds.append(time.perf_counter() - start)
                wrong += not is_right(rows, expected, tolerance)
            firsts.append(f"| {event} | {ready:.2f} s | {seconds[first] * 1000:.1f} ms |")
    print("| Restart | Until ready | First answer |", "|---|---|---|", *firsts, sep="\n")
    print(f"\nBoxes in the photos: {[len(expected) for _, expected in cases]}")
    print(f"{len(seconds) - wrong} right, {wrong} wrong, {late} late, {lost} sent while the server was down")
    print(f"Median {statistics.median(seconds) * 1000:.1f} ms, slowest {max(seconds) * 1000:.1f} ms")
    sys.exit(bool(wrong or late))


if __name__ == "__main__":
    main()
