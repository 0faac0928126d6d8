"""Makes a random language model want to say a given text. A grammar can still overrule it."""

from tensorkiln.tasks.text.sampling import Sampler


def following(script):
    """A class for `model.Sampler`. The script gives the tokens of a reply for those of its prompt."""

    class Scripted(Sampler):
        def __init__(self, sampling, seed, prompt, biases):
            super().__init__(sampling, seed, prompt, biases)
            self._wanted = iter(script(prompt))

        def choose(self, logits, banned=None):
            if (token := next(self._wanted, None)) is not None:
                logits[token] += 1000
            return super().choose(logits, banned)

    return Scripted
