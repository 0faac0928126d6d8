"""Measures the CPU time from 1080p NV12 frames to a YOLOX's boxes, beside ONNX Runtime with OpenCV.

The peer gets the best of several ways. The engines take turns, each in a process of its own.
"""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from measuring import in_new_process, show_table

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
HEIGHT, WIDTH, THRESHOLD, OVERLAP = 1080, 1920, 0.4, 0.45
Detect = Callable[[np.ndarray], list]


def frames_of(photo: Path) -> list[np.ndarray]:
    """A slow pan, in more frames than the cache holds."""
    picture, frames = cv2.resize(cv2.imread(str(photo)), (WIDTH + 64, HEIGHT)), []
    for left in range(0, 64, 4):
        planes = cv2.cvtColor(picture[:, left : left + WIDTH], cv2.COLOR_BGR2YUV_I420)
        frames.append(np.vstack([planes[:HEIGHT], planes[HEIGHT:].reshape(2, -1).T.reshape(-1, WIDTH)]))
    return frames


def ours(options: argparse.Namespace, threads: int) -> Detect:
    import tensorkiln

    detector = tensorkiln.load_detector(options.model, frames="nv12", threads=threads, target=options.target)
    return lambda frame: [each.box for each in detector.detect(frame)]


def peer(options: argparse.Namespace, threads: int, *, resizes_first: bool) -> Detect:
    import onnxruntime

    cv2.setNumThreads(1)
    (settings := onnxruntime.SessionOptions()).intra_op_num_threads = threads
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    [port] = (session := onnxruntime.InferenceSession(options.model, settings)).get_inputs()
    side, strides = port.shape[-1], (8, 16, 32)
    canvas, height = np.full(port.shape, 114, np.float32), side * HEIGHT // WIDTH // 2 * 2
    cells = np.array([(x, y, step) for step in strides for y, x in np.ndindex(side // step, side // step)], np.float32)

    def detect(frame: np.ndarray) -> list:
        if resizes_first:
            chroma = cv2.resize(frame[HEIGHT:].reshape(HEIGHT // 2, -1, 2), (side // 2, height // 2))
            small = cv2.cvtColorTwoPlane(cv2.resize(frame[:HEIGHT], (side, height)), chroma, cv2.COLOR_YUV2BGR_NV12)
        else:
            small = cv2.resize(cv2.cvtColor(frame, cv2.COLOR_YUV2BGR_NV12), (side, height))
        canvas[0, :, :height] = small.transpose(2, 0, 1)
        [[rows]] = session.run(None, {port.name: canvas})
        rows, own = rows[passing := rows[:, 4] >= THRESHOLD], cells[passing]
        table, sizes = rows[:, 5:] * rows[:, 4:5], np.exp(rows[:, 2:4])
        boxes = np.hstack([rows[:, :2] + own[:, :2] - sizes / 2, sizes]) * own[:, 2:] * (WIDTH / side)
        kept = cv2.dnn.NMSBoxesBatched(boxes, table.max(1), table.argmax(1), THRESHOLD, OVERLAP) if len(rows) else ()
        return [np.r_[boxes[at, :2], boxes[at, :2] + boxes[at, 2:]].clip(0, [WIDTH, HEIGHT] * 2) for at in kept]

    return detect


def measure(engine: Callable[[], Detect], photo: Path, laps: int) -> tuple[float, float, list]:
    """Milliseconds a frame, of the CPU and of the clock, and the first frame's boxes."""
    frames, detect = frames_of(photo), engine()
    boxes = [detect(frame) for frame in frames]
    began = np.array([time.process_time(), time.perf_counter()])
    for frame in frames * laps:
        detect(frame)
    return *(1e3 * ([time.process_time(), time.perf_counter()] - began) / (laps * len(frames))), boxes[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="YOLOX's own ONNX export")
    parser.add_argument("photo", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--laps", type=int, default=12)
    parser.add_argument("--target", help="for tensorkiln, such as avx2")
    options, engines = parser.parse_args(), {}
    for threads in (1, 2):
        for order, first in (("resizing", True), ("converting", False)):
            engines[f"ONNX Runtime, OpenCV {order} first", threads] = functools.partial(
                peer, options, threads, resizes_first=first
            )
        engines["tensorkiln", threads] = functools.partial(ours, options, threads)
    turns = [
        {key: in_new_process(measure, each, options.photo, options.laps) for key, each in engines.items()}
        for _ in range(options.rounds)
    ]
    times = {key: [statistics.median(turn[key][part] for turn in turns) for part in range(2)] for key in engines}
    best = min(cpu for (name, _), (cpu, _) in times.items() if name != "tensorkiln")
    rows = (
        [*key, f"{cpu:.2f}", f"{cpu / best:.2f}", f"{clock:.2f}", np.rint(turns[0][key][2][:1]).astype(int).tolist()]
        for key, (cpu, clock) in times.items()
    )
    show_table(("Engine", "Threads", "CPU ms", "Of the peer's best", "Clock ms", "Best box"), rows)


if __name__ == "__main__":
    main()
