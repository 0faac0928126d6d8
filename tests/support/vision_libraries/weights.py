"""Random weights whose boxes and scores vary with the photo, and do not hang on the last bit of a pixel."""

import functools

import numpy as np
import torch
from PIL import ImageOps

from support.vision_libraries import PHOTOS, photo

NAMES = ["ant", "bee", "cat", "dog's toy", "eel", "fox", "gnu"]


def examples(size, *, is_letterboxed=True):
    """The photos from 0 to 1. `size` is (height, width)."""
    fitted = (
        ImageOps.pad(picture, size[::-1], color=(114,) * 3) if is_letterboxed else picture.resize(size[::-1])
        for picture in map(photo, PHOTOS)
    )
    return torch.from_numpy(np.stack(list(fitted))).permute(0, 3, 1, 2).contiguous() / 255


def enliven(model, run, targets, sharp=()):
    """`targets` has the mean and the deviation that each of some layers is to give, while `run` runs the examples.

    Batch norms get the examples' statistics, and put the activations where they are nearly linear. The `sharp`
    ones do not, so that masks have edges.
    """

    def measure(norm, inputs):
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        norm.running_var.fill_(inputs[0].var((0, 2, 3)).mean().item())
        norm.weight.fill_(1 if norm in sharp else 0.25)
        norm.bias.fill_(0 if norm in sharp else 0.6)

    def standardise(layer, inputs, output):
        mean, deviation = map(torch.as_tensor, targets[layer])
        is_convolution = isinstance(layer, torch.nn.Conv2d)
        rows = (output.movedim(1, -1) if is_convolution else output).flatten(0, -2)
        factor = deviation / rows.std(0)
        layer.weight.mul_(factor.view(-1, *[1] * (layer.weight.ndim - 1)))
        layer.bias.copy_((layer.bias - rows.mean(0)) * factor + mean)
        return layer.forward(*inputs)

    for layer in targets:
        torch.nn.init.normal_(layer.weight, std=0.02)
    norms = [module for module in model.modules() if hasattr(module, "running_var")]
    hooks = [norm.register_forward_pre_hook(measure) for norm in norms]
    hooks += [layer.register_forward_hook(standardise) for layer in targets]
    model.eval()
    run()
    for hook in hooks:
        hook.remove()


def anchored_targets(head, classes):
    """For the `Detect` layer of YOLOv5 or YOLOv7, whose rows may end with a mask's coefficients."""
    rest = head.no - 5 - classes
    mean, deviation = [0] * 4 + [-3.2] + [0] * (classes + rest), [0.5] * 4 + [1.1] + [1] * (classes + rest)
    return dict.fromkeys(head.m, (mean * head.na, deviation * head.na))


def use_torchscript_exporter():
    """It was the default when these libraries were written."""
    torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)


def letterboxed(letterbox, picture, size):
    """In floats, since OpenCV's rounding of bytes would decide ties among so many random boxes."""
    return (
        torch.from_numpy(letterbox(np.asarray(picture, np.float32), size, auto=False)[0]).permute(2, 0, 1)[None] / 255
    )


def table(rows):
    """From rows of corners, a score and a class."""
    return {"boxes": rows[:, :4], "scores": rows[:, 4], "classes": rows[:, 5]}
