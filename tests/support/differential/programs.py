"""A random program is a short list of recipes and seeds, from which its graph is built."""

from dataclasses import dataclass, replace

from support.differential import layers  # noqa: F401  # registers its recipes
from support.differential.recipes import RECIPES, drawn_recipe
from support.differential.scene import MOST_ELEMENTS, Inputs, Scene, UnfitError, need
from support.differential.slopes import with_gradients
from support.draws import Draw
from tensorkiln import Error, builder
from tensorkiln.ir.types import FLOAT32, FLOAT64, is_float
from tensorkiln.ops.elementwise import Bitcast
from tensorkiln.ops.packed import PackedMatMul
from tensorkiln.passes.differentiation import check_differentiable


@dataclass(frozen=True)
class Program:
    """Its `repr` rebuilds it."""

    seed: int
    steps: tuple
    """Each is a recipe's name, a seed, and which result it takes: 0 is the first input, 1 the first step's."""
    largest: int = 200
    """Of the sizes that are drawn."""
    openness: float = 0
    emptiness: float = 0
    oddness: float = 0
    wildness: float = 0
    """The shares of sizes that are open and that are zero, of elements that are special, and of textured tensors."""
    extra_outputs: int = 0
    """How many values from within the steps are outputs too."""
    is_differentiated: bool = False
    """Then it has only steps that have gradients, and those follow its outputs."""

    @staticmethod
    def drawn(seed):
        draw = Draw(seed)
        steps = tuple(
            (drawn_recipe(draw), draw.integer(0, 9999), place if draw.chance(0.8) else draw.integer(0, place))
            for place in range(draw.choice(1, 2, 2, 2, 3, 3, 5))
        )
        return Program(
            seed,
            steps,
            largest=draw.choice(200, 200, 200, 200, 17, 3),
            openness=draw.choice(0, 0, 0, 0.3, 0.7),
            emptiness=draw.choice(*[0.005] * 9, 0.25),
            oddness=draw.choice(0, 0, 0.02, 0.3),
            wildness=draw.choice(0, 0.5, 1),
            extra_outputs=draw.choice(0, 0, 1, 2),
        )

    @staticmethod
    def differentiated(seed):
        """Small, and on plain data."""
        draw = Draw([seed, 3])
        names = [name for name in (drawn_recipe(draw) for _ in range(draw.integer(2, 6))) if name != "deep_sum"]
        steps = tuple((name, draw.integer(0, 9999), place) for place, name in enumerate(names))
        return Program(seed, steps, draw.choice(3, 5, 9, 17), draw.choice(0, 0, 0.5), is_differentiated=True)

    def without(self, place):
        """What took the step's result takes its operand."""

        def moved(source):
            return self.steps[place][2] if source == place + 1 else source - (source > place)

        steps = [(name, seed, moved(source)) for name, seed, source in self.steps]
        return replace(self, steps=(*steps[:place], *steps[place + 1 :]))

    def simpler(self):
        yield from map(self.without, reversed(range(len(self.steps))))
        for name in ("extra_outputs", "openness", "emptiness", "oddness", "wildness"):
            if getattr(self, name):
                yield replace(self, **{name: 0})
        yield from (replace(self, largest=size) for size in (1, 2, 3, 5, 9, 17, 33) if size < self.largest)

    def build(self):
        """The inputs, with their graph. A step that does not fit its operand is left out."""
        inputs = Inputs()
        with builder.Builder(inputs.graph, inputs.examples).active():
            scene = Scene([self.seed, 1], self, inputs, [])
            results = [_first_input(scene)]
            for place, (name, seed, source) in enumerate(self.steps):
                try:
                    results.append(RECIPES[name][0](Scene(seed, self, inputs, _values(inputs.graph)), results[source]))
                    need(scene.room(results[-1]))
                    if self.is_differentiated:
                        _need_gradient(results[-1], inputs)
                except (UnfitError, Error):
                    return self.without(place).build()
            taken = {source for _, _, source in self.steps}
            outputs = [value for place, value in enumerate(results) if place not in taken]
            outputs = with_gradients(outputs, inputs.graph.inputs) if self.is_differentiated else outputs
        inputs.graph.set_outputs([*outputs, *(scene.choice(*_values(inputs.graph)) for _ in range(self.extra_outputs))])
        inputs.graph.remove_dead_nodes()
        return inputs


def _need_gradient(y, inputs):
    """Finite differences need all floats to be widened to float64."""
    graph = inputs.graph
    need(all(x.dtype in (FLOAT32, FLOAT64) for x in _values(graph) if is_float(x.dtype)))
    need(not any(isinstance(node.operator, Bitcast | PackedMatMul) or node.operator.subgraphs for node in graph))
    check_differentiable(y, [x for x in graph.inputs if is_float(x.dtype)])
    inputs.examples.array(y)  # raises for a step that has no answer


def _first_input(scene):
    shape, elements = [], scene.choice(100, 1000, 1000, MOST_ELEMENTS // 3)
    for _ in range(scene.choice(0, 1, 1, *(2, 3, 4) * 5, 5)):
        shape.insert(scene.integer(0, len(shape)), scene.size(elements // max(scene.estimate(*shape), 1) // 2))
    return scene.fed(shape, FLOAT32 if scene.chance(0.5) or scene.program.is_differentiated else scene.dtype())


def _values(graph):
    return [*graph.inputs, *(value for node in graph for value in node.outputs)]
