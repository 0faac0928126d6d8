"""What transformers makes of the checkpoints of `support.whisper_cases`."""

import itertools

import torch
import transformers

from support.whisper import END, RATE
from support.whisper_cases import PIECES, SOUND, requests


def features(folder, sound=SOUND):
    """[1, mels, frames]."""
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    return extractor(sound, sampling_rate=RATE, return_tensors="pt").input_features


@torch.no_grad()
def answers(folder, case):
    """As `whisper_cases.answers`."""
    model, mels = transformers.WhisperForConditionalGeneration.from_pretrained(folder).eval(), features(folder)
    tokenizer, settings = transformers.AutoTokenizer.from_pretrained(folder), model.generation_config
    language = tokenizer.convert_ids_to_tokens(int(model.detect_language(mels))) if settings.is_multilingual else "en"
    tokens = {}
    for name, request in requests(case).items():
        options = {"return_timestamps": request.get("timestamps", True), "force_unique_generate_call": True}
        if settings.is_multilingual:
            options |= {"language": request.get("language", language), "task": request.get("task", "transcribe")}
        if "prompt" in request:
            options["prompt_ids"] = tokenizer.get_prompt_ids(request["prompt"], "pt")
        whole = model.generate(mels, **options)[0].tolist()
        said = whole[whole.index(settings.decoder_start_token_id) :]
        tokens[name] = [token for token in said if not END <= token <= settings.no_timestamps_token_id]
    given, ends = torch.tensor([list(itertools.chain(*PIECES))]), itertools.accumulate(map(len, PIECES))
    logits = model(mels, decoder_input_ids=given).logits[0, [end - 1 for end in ends]]
    return {"language": language.strip("<|>"), "logits": logits.numpy(), "tokens": tokens}
