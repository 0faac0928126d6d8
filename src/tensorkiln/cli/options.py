"""The arguments and options that the commands share."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tensorkiln
from tensorkiln.backends import Backend
from tensorkiln.cli.operators import operators_in
from tensorkiln.cli.terminal import progress
from tensorkiln.formats.source import locate
from tensorkiln.ir.program import Program
from tensorkiln.model.loading import choose_backend
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.model.reading import read_program
from tensorkiln.ops.unresolved import CustomOperator
from tensorkiln.tasks.text.folders import names_folder

if TYPE_CHECKING:
    from tensorkiln.tasks.vision.subject import Subject

BackendName = Annotated[str, typer.Option(metavar="NAME", help="cpu for machine code, gpu, or reference for NumPy.")]
Seconds = Annotated[float, typer.Option(min=0, metavar="S", help="How long to keep timing.")]
Runs = Annotated[int | None, typer.Option(min=1, metavar="N", help="Time exactly this many runs instead.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
InputFiles = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        help="FILE.npy for a model's only input, NAME=FILE.npy for one of several, or FILE.npz with arrays by name.",
    ),
]


@dataclass(frozen=True)
class ModelOptions:
    """The arguments of `tensorkiln.load`, as the command line gives them."""

    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model's file, or hf://owner/repo/file.")]
    backend: BackendName = "cpu"
    threads: Annotated[int | None, typer.Option(metavar="N", help="By default, the cores available.")] = None
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="The instruction set, such as avx2; by default, this CPU's.")
    ] = None
    precision: Annotated[str, typer.Option(metavar="NAME", help="f32; or bf16 on a CPU, and f16 on a GPU.")] = "f32"
    shape: Annotated[
        list[str] | None, typer.Option(metavar="NAME=1,3,224,224", help="Fix an input's open dimensions. Repeatable.")
    ] = None
    output_tensor: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Compute this tensor in place of the model's outputs. Repeatable."),
    ] = None
    input_tensor: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Feed this tensor, and leave out what computes it. Repeatable."),
    ] = None
    signature: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="An entry point of a TFLite or .pt2 file; by default, the main one."),
    ] = None
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Run the machine code that a .kiln file carries: it can do anything.")
    ] = False
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="For --backend gpu: one that `tensorkiln devices` lists.")
    ] = None
    operators: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE", help="A Python file or module with operators of your own. Repeatable."),
    ] = None

    @property
    def custom_operators(self) -> list[CustomOperator]:
        return [each for name in self.operators or () for each in operators_in(name)]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(map(_parse_shape, self.shape or ()))

    def choose_backend(self) -> Backend:
        return choose_backend(self.backend, self.threads, self.precision, self.target, self.device)

    def read(self) -> Program:
        self._download_visibly()
        with progress(f"Reading {self.model}"):
            return read_program(
                self.model,
                self.shapes,
                self.output_tensor,
                self.signature,
                self.custom_operators,
                self.input_tensor or None,
            )

    def load(self) -> tensorkiln.Model:
        self._download_visibly()
        with progress(f"Compiling {self.model}"):
            return tensorkiln.load(self.model, **self.keywords())

    def subject(self, preprocessing: Preprocessing) -> "Subject":
        from tensorkiln.tasks.vision.subject import Subject  # imports the compiler

        self._download_visibly()
        with progress(f"Reading {self.model}"):
            return Subject.open(self.model, None, self.keywords() | {"preprocessing": preprocessing})

    def keywords(self) -> dict[str, Any]:
        plain = ("backend", "threads", "shapes", "precision", "target", "signature", "trust_code", "device")
        renamed = {
            "inputs": self.input_tensor or None,
            "outputs": self.output_tensor,
            "operators": self.custom_operators,
        }
        return {name: getattr(self, name) for name in plain} | renamed

    def _download_visibly(self) -> None:
        """The hub's client draws its own progress bar, which a spinner would overwrite."""
        if sys.stderr.isatty() and not names_folder(self.model):
            locate(self.model)


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, listed = text.rpartition("=")
    sizes = [size.strip() for size in listed.split(",")] if listed else []
    if not name or not all(size.isdecimal() for size in sizes):
        raise typer.BadParameter(f"{text!r} is not of the form NAME=1,3,224,224", param_hint="--shape")
    return name, tuple(map(int, sizes))


def with_model_options(command: Callable[..., None], without: Collection[str] = ()) -> Callable[..., None]:
    """Replaces a command's first parameter, a `ModelOptions`, by that class's fields, where typer can see them."""
    without = {*without, "device"} if "backend" in without else without
    return expanded(command, next(iter(inspect.signature(command).parameters)), ModelOptions, without)


def expanded(
    command: Callable[..., None], parameter: str, build: Callable[..., object], without: Collection[str] = ()
) -> Callable[..., None]:
    """Replaces a parameter by those of what builds its value: the required ones come first, and the others last."""
    shared = [item for item in inspect.signature(build).parameters.values() if item.name not in without]
    own = [item for item in inspect.signature(command).parameters.values() if item.name != parameter]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        value = build(**{item.name: arguments.pop(item.name) for item in shared})
        command(**arguments, **{parameter: value})

    required = [item for item in shared if item.default is item.empty]
    parameters = [item.replace(kind=item.KEYWORD_ONLY) for item in (*required, *own, *shared[len(required) :])]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {item.name: item.annotation for item in parameters}
    return wrapper
