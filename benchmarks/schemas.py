"""Counts the sampled replies that satisfy their JSON schema, among 200 that end by themselves.

It exits with 1 unless all do. It needs jsonschema, which the test extra brings.
"""

import itertools
import json
import sys
from typing import Any

import jsonschema

import tensorkiln

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLIES, CHOICES, MOST_TOKENS = 200, 9, 100


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT, WORD = {"type": "string"}, {"type": "string", "minLength": 2, "maxLength": 12}
TREE = record(value={"type": "integer"}, left={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/tree"}]})
SCHEMAS: dict[str, dict[str, Any]] = {
    "a person": record(name=TEXT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "the mood of 'I love it'": {"enum": ["positive", "negative", 'it\'s "mixed"', None]},
    "some fruits": {"type": "array", "items": WORD, "minItems": 2, "maxItems": 5},
    "a place on Earth": record(
        latitude={"type": "number", "minimum": -90, "maximum": 90},
        longitude={"type": "number", "exclusiveMinimum": -180, "maximum": 180},
    ),
    "a product's code": record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}, sold={"type": "boolean"}),
    "a meeting": record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    "a linked list": {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
    "a shape": {
        "oneOf": [
            record(kind={"const": "circle"}, radius={"type": "number"}),
            record(kind={"const": "square"}, side={"type": "integer", "multipleOf": 5}),
        ]
    },
    "a name and a score": {"type": "array", "prefixItems": [WORD, {"type": "integer"}], "items": False, "minItems": 2},
    "the prices of two drinks": {"type": "object", "additionalProperties": {"type": "number"}, "maxProperties": 2},
    "a book": {"type": "object", "properties": {"title": TEXT, "année": {"type": ["integer", "null"]}}},
    "an order": record(buyer=record(name=WORD), items={"type": "array", "items": record(item=WORD), "maxItems": 2}),
}


def satisfies(text: str, schema: dict[str, Any]) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError) as error:
        print(f"{text}\n    {str(error).splitlines()[0]}")
        return False
    return True


def main() -> int:
    model = tensorkiln.load_language_model(CHECKPOINT, weights="int8")
    verdicts: list[bool] = []
    cut = 0
    for seed, (subject, schema) in enumerate(itertools.cycle(SCHEMAS.items())):
        if not (count := min(CHOICES, REPLIES - len(verdicts))):
            break
        form = {"type": "json_schema", "json_schema": {"schema": schema}}
        options: dict[str, Any] = {"temperature": 1, "seed": seed, "max_tokens": MOST_TOKENS, "response_format": form}
        for reply in model.generate(f"Give {subject} as JSON.", n=count, **options):
            text = "".join(reply)
            if reply.finish_reason == "stop":
                verdicts.append(satisfies(text, schema))
            else:
                cut += 1
    print(
        f"{sum(verdicts)} of {REPLIES} satisfy their schema, of {len(SCHEMAS)}; {cut} more reached {MOST_TOKENS} tokens"
    )
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
