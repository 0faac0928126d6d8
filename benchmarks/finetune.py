"""Measures a training step beside eager PyTorch, and how closely 20 steps follow its losses. It needs transformers.

Both train the convolutions and a new head by AdamW, with the batch norms frozen, and start from the input of the first
layer that is trained. The engines take turns, each in a process of its own.
"""

import argparse
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from measuring import in_new_process, peak_megabytes, show_table

os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
BATCH, CLASSES, RATE, SIDE = 16, 10, 1e-5, 224
LAST_BLOCK = {"ResNet-18": 2, "MobileNetV2": 4}
"""Its convolutions."""
Step = Callable[[], float]


def parts_of(name: str) -> tuple:
    """The layers before the last block, and the rest up to the features."""
    import torch
    import transformers

    torch.manual_seed(0)
    if name == "ResNet-18":
        model = transformers.ResNetModel.from_pretrained("microsoft/resnet-18")
        *early, last = [model.embedder, *(layer for stage in model.encoder.stages for layer in stage.layers)]
        late = [last]
    else:
        model = transformers.MobileNetV2Model(transformers.MobileNetV2Config(tf_padding=False))
        with torch.no_grad():
            for _ in range(3):  # its weights are random, and this gives its norms their statistics
                model.train()(torch.randn(4, 3, SIDE, SIDE))
        early, late = [model.conv_stem, *model.layer[:-1]], [model.layer[-1], model.conv_1x1]
    late += [torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    return torch.nn.Sequential(*early).eval(), torch.nn.Sequential(*late).eval()


def example(width: int) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """The pictures, their classes, and the head."""
    random = np.random.default_rng(0)
    head = [random.normal(0, width**-0.5, shape).astype(np.float32) for shape in ((width, CLASSES), CLASSES)]
    return random.standard_normal((BATCH, 3, SIDE, SIDE), np.float32), np.arange(BATCH) % CLASSES, head


def export(name: str, path: Path) -> None:
    import torch

    torch.export.save(torch.export.export(torch.nn.Sequential(*parts_of(name)), (torch.zeros(1, 3, SIDE, SIDE),)), path)


def pytorch(name: str, is_whole: bool, threads: int, *, channels_last: bool) -> Step:
    import torch

    torch.set_num_threads(threads)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    early, late = (part.requires_grad_(False).to(memory_format=layout) for part in parts_of(name))
    pictures, classes, head = example(late(early(torch.zeros(1, 3, SIDE, SIDE))).shape[1])
    x, model = torch.from_numpy(pictures), torch.nn.Sequential(early, late) if is_whole else late
    x = (x if is_whole else torch.cat([early(each[None]) for each in x])).contiguous(memory_format=layout)
    trained = [*map(torch.from_numpy, head), *(each for each in model.parameters() if each.ndim == 4)]
    optimiser = torch.optim.AdamW([each.requires_grad_() for each in trained], RATE)

    def step() -> float:
        optimiser.zero_grad()
        (
            loss := torch.nn.functional.cross_entropy(model(x) @ trained[0] + trained[1], torch.from_numpy(classes))
        ).backward()
        optimiser.step()
        return loss.item()

    return step


def ours(path: Path, layers: int | None, threads: int, target: str | None) -> Step:
    from tensorkiln.model.loading import choose_backend
    from tensorkiln.model.preprocessing.frames import computed_outputs
    from tensorkiln.model.reading import read_program
    from tensorkiln.tools.finetune import surgery
    from tensorkiln.tools.finetune.training import Trainable, Trainer

    program, backend = read_program(path), choose_backend("cpu", threads, "f32", target)
    pictures, classes, head = example(computed_outputs(program)[0].shape[1])
    _, constants = surgery.loosen_layers(program, features := program.graph.outputs[0], layers)
    logits, own = surgery.add_head(program, features, surgery.Standard(*np.float32([[0], [1]])), head)
    network = Trainable.of(program, logits, constants + own)
    frozen = backend.compile(network.frozen)
    inputs = list(map(np.concatenate, zip(*(frozen.run([each[None]]) for each in pictures), strict=True)))
    (trainer := Trainer(network, BATCH, backend)).start(network.to_parameters([x.constant for x in constants + own]))
    return functools.partial(trainer.step, inputs, np.eye(CLASSES, dtype=np.float32)[classes] / BATCH, RATE)


def measure(engine: Callable[[], Step], steps: int) -> tuple[float, float, np.ndarray]:
    """The median seconds, the peak of memory, and the losses."""
    step, losses, seconds = engine(), [], []
    for _ in range(steps):
        began = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[2:]), peak_megabytes(), np.array(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=LAST_BLOCK, default=list(LAST_BLOCK))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--target", help="for tensorkiln, such as avx2")
    options = parser.parse_args()

    def rows(folder: str) -> object:
        for name in options.models:
            in_new_process(export, name, path := Path(folder, f"{name}.pt2"))
            for layers in (LAST_BLOCK[name], None):
                engines = [functools.partial(ours, path, layers, options.threads, options.target)]
                engines += [
                    functools.partial(pytorch, name, not layers, options.threads, channels_last=each)
                    for each in (False, True)
                ]
                (own, *theirs), peaks, losses = zip(
                    *(in_new_process(measure, each, options.steps) for each in engines), strict=True
                )
                times = (f"{1e3 * each:,.0f}; {each / own:.2f}" for each in theirs)
                distances = "; ".join(f"{abs(each - losses[1]).max():.1e}" for each in losses[::2])
                follows = f"{losses[0][0]:.3f} to {losses[0][-1]:.3f}; {distances}"
                yield (
                    name,
                    "last block" if layers else "all",
                    f"{1e3 * own:,.0f}",
                    *times,
                    f"{peaks[0]:,.0f} / {min(peaks[1:]):,.0f}",
                    follows,
                )

    with tempfile.TemporaryDirectory() as folder:
        peers = "PyTorch: ms; lead", "With channels last"
        show_table(
            (
                "Model",
                "Trained",
                "Step, ms",
                *peers,
                "Peak MB, ours / its",
                "Loss; largest difference from PyTorch, ours and its other layout's",
            ),
            rows(folder),
        )


if __name__ == "__main__":
    main()
