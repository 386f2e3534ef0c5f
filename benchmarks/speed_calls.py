"""Run one Python call of the speed benchmark with whichever version of topicvae is on the path.

The JSON request on standard input has the name of a "function" of this file and its "arguments". The file imports
nothing from `benchmarks`, and uses only the interfaces that the earlier version has too.
"""

import inspect
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import topicvae

WARMUP_TEXT_COUNT = 100


def measure_transform(model_path: str, texts: list[str], latency_text_count: int) -> dict[str, float]:
    """Return the "seconds" of `transform` on all `texts`, and its median "latency_seconds" on one."""
    return time_encoder(topicvae.TopicModel.from_pretrained(model_path).transform, texts, latency_text_count)


def time_encoder(encode: Callable[[list[str]], object], texts: list[str], latency_text_count: int) -> dict[str, float]:
    """Return the "seconds" of `encode` on all `texts` and its median "latency_seconds" on one, after a warm-up."""

    def time_texts(batch: list[str]) -> float:
        start = perf_counter()
        encode(batch)
        return perf_counter() - start

    encode(texts[-WARMUP_TEXT_COUNT:])
    latency = median(time_texts([text]) for text in texts[:latency_text_count])
    return {"seconds": time_texts(texts), "latency_seconds": latency}


def train_generator(model_path: str, texts: list[str], settings: dict[str, Any]) -> None:
    """Fit a generator with the default preset, and save it."""
    topicvae.TopicGenerator(settings=settings).fit(texts).save_pretrained(model_path)


def measure_generation(
    model_path: str, interfaces: Sequence[str], text_counts: dict[str, int], min_seconds: float
) -> dict[str, dict[str, float]]:
    """Return the tokens per second of each of `interfaces`, for each of the named `text_counts`."""
    from transformers import pipeline

    generator = topicvae.TopicGenerator.from_pretrained(model_path)
    model, tokenizer = generator.model_, generator.tokenizer_
    text_pipeline = pipeline("text-generation", model, tokenizer=tokenizer, device=model.device)

    def generate_with_model(text_count: int) -> list[str]:
        return tokenizer.batch_decode(model.generate(num_return_sequences=text_count), skip_special_tokens=True)

    def generate_with_pipeline(text_count: int) -> list[str]:
        return [output["generated_text"] for output in text_pipeline("", num_return_sequences=text_count)]

    # No other interface rejects copies of training texts, and neither does the earlier version.
    options = {"keep_copies": True} if "keep_copies" in inspect.signature(generator.generate).parameters else {}
    functions = {
        "estimator": partial(generator.generate, **options),
        "model": generate_with_model,
        "pipeline": generate_with_pipeline,
    }
    return {
        name: {key: measure_token_throughput(functions[name], count, min_seconds) for key, count in text_counts.items()}
        for name in interfaces
    }


def measure_token_throughput(generate: Callable[[int], list[str]], text_count: int, min_seconds: float) -> float:
    """Return the tokens per second of calls for `text_count` texts, after a warm-up. Each text has an end token."""
    generate(text_count)
    token_count, start = 0, perf_counter()
    while (seconds := perf_counter() - start) < min_seconds or not token_count:
        token_count += sum(len(text.split()) + 1 for text in generate(text_count))
    return token_count / seconds


def main() -> None:
    """Print the result of the requested function as JSON."""
    request = json.load(sys.stdin)
    with redirect_stdout(sys.stderr):
        result = globals()[request["function"]](**request["arguments"])
    json.dump(result, sys.stdout)


if __name__ == "__main__":
    main()
