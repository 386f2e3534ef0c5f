"""This module measures the throughput of training and generation, and the bound that matrix products set on it.

It also runs on GPU hosts, so it imports only what training and generation need.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from topicvae import FetLmConfig, TopicGenerator, TopicModel

from .measurement import ThroughputCallback, measure_cpu_gflops, read_memory_gb
from .runner import Result
from .speed_calls import measure_token_throughput
from .topic_protocol import load_bag_of_words
from .workload import Workload

WARMUP_STEPS = 10
# A multiply-add is 2 FLOPs. The backward pass has two matrix products for each one of the forward pass.
INFERENCE_FLOPS_PER_WEIGHT = 2
TRAINING_FLOPS_PER_WEIGHT = 6
# After 300 steps, generated texts have the corpus's lengths. The paper preset needs a higher learning rate for that.
GENERATOR_SETTINGS = {"default": {"max_steps": 300}, "paper": {"max_steps": 300, "learning_rate": 4e-3}}
HOT_PATH_TEXT_COUNT = 256
FREQUENCY_SAMPLE_SIZE = 2000


def measure_topic_model_training(workload: Workload, name: str, preset: str, steps: int) -> Result:
    """Return the training documents per second of a `TopicModel` on the corpus `name`."""
    corpus = load_bag_of_words(workload.loader, name)
    callback = _create_callback(workload, steps)
    settings = {"max_steps": callback.max_steps}
    topic_model = TopicModel(workload.layer_sizes, vocabulary=corpus.vocabulary, preset=preset, settings=settings)
    gflops_before = measure_cpu_gflops()
    topic_model.fit(corpus.train.texts, callbacks=[callback])

    # The topic-word matrices are computed once per step, and the encoder runs once per document.
    model = topic_model.model_
    step_weight_count = model.config.vocab_size * model.config.embedding_size * sum(model.config.num_topics)
    weight_count = step_weight_count * callback.step_count / callback.row_count
    weight_count += _count_dense_weights(model.get_submodule("encoder"))
    return _build_result(callback.row_count / callback.seconds, TRAINING_FLOPS_PER_WEIGHT * weight_count, gflops_before)


def measure_generator_training(workload: Workload, preset: str, overrides: dict[str, Any] | None = None) -> Result:
    """Return the training tokens per second of a `TopicGenerator` on the Penn Treebank.

    Without `overrides`, the generator is saved for the rows that measure generation.
    """
    texts = workload.load_texts("ptb")
    settings = GENERATOR_SETTINGS[preset] | (overrides or {})
    callback = _create_callback(workload, settings["max_steps"])
    generator = TopicGenerator(preset=preset, settings=settings | {"max_steps": callback.max_steps})
    gflops_before = measure_cpu_gflops()
    generator.fit(texts, callbacks=[callback])
    if overrides is None:
        generator.save_pretrained(workload.get_model_path(preset))

    model, config = generator.model_, generator.model_.config
    token_count = callback.token_count + callback.row_count  # each passage also predicts an end token
    frequencies = _compute_token_frequencies(generator, texts)
    inclusion = np.ones(config.vocab_size)
    if config.sampled_tokens:
        # The sampled softmax scores the tokens of the batch, and others in proportion to their frequency's square root.
        proposal = np.sqrt(frequencies) / np.sqrt(frequencies).sum()
        not_sampled = 1 - np.minimum(1, config.sampled_tokens * proposal)
        not_in_batch = (1 - frequencies) ** (token_count / callback.step_count)
        inclusion -= not_sampled * not_in_batch
    weight_count = (
        _count_dense_weights(model.get_submodule("sequence_encoder"))
        - _count_dense_weights(model.get_submodule("sequence_encoder.head"))  # it runs once per passage
        + _count_dense_weights(model.get_submodule("decoder"))
        + _count_output_weights(config, frequencies, inclusion)
    )
    return _build_result(token_count / callback.seconds, TRAINING_FLOPS_PER_WEIGHT * weight_count, gflops_before)


def measure_generation(workload: Workload, preset: str) -> Result:
    """Return the tokens per second of `TopicGenerator.generate` for 256 texts."""
    generator = _load_generator(workload, preset)
    gflops_before = measure_cpu_gflops()
    generate = partial(generator.generate, keep_copies=True)
    throughput = measure_token_throughput(
        generate, workload.scale_count(HOT_PATH_TEXT_COUNT), workload.throughput_seconds
    )

    config = generator.model_.config
    frequencies = _compute_token_frequencies(generator, generate(workload.scale_count(FREQUENCY_SAMPLE_SIZE)))
    weight_count = _count_dense_weights(generator.model_.get_submodule("decoder"))
    weight_count += _count_output_weights(config, frequencies, np.ones(config.vocab_size))
    return _build_result(throughput, INFERENCE_FLOPS_PER_WEIGHT * weight_count, gflops_before)


def _create_callback(workload: Workload, steps: int) -> ThroughputCallback:
    warmup_steps = workload.scale_count(WARMUP_STEPS)
    return ThroughputCallback(warmup_steps, workload.scale_count(steps, minimum=warmup_steps + 1))


def _load_generator(workload: Workload, preset: str) -> TopicGenerator:
    if not workload.get_model_path(preset).exists():
        measure_generator_training(workload, preset)
    return TopicGenerator.from_pretrained(workload.get_model_path(preset))


def _compute_token_frequencies(generator: TopicGenerator, texts: Sequence[str]) -> np.ndarray:
    """Return each token's relative frequency. The start token of each text stands for its end token."""
    token_ids = list(chain.from_iterable(generator.tokenizer_(texts).input_ids))
    return np.bincount(token_ids, minlength=generator.model_.config.vocab_size) / len(token_ids)


def _count_dense_weights(module: nn.Module) -> int:
    """Count the entries of the matrices in the linear and LSTM layers of `module`."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.LSTM)]
    return sum(parameter.numel() for layer in layers for parameter in layer.parameters() if parameter.dim() == 2)


def _count_output_weights(config: FetLmConfig, frequencies: np.ndarray, inclusion: np.ndarray) -> float:
    """Return the expected number of output weights for one token. Only a rare token needs the softmax's second level.

    Args:
        config: The model's configuration.
        frequencies: Each token's relative frequency, of shape `(vocab_size,)`.
        inclusion: Each token's probability of being scored by the softmax, of shape `(vocab_size,)`.
    """
    head_size = config.common_tokens or config.vocab_size
    logit_count = inclusion[:head_size].sum() + frequencies[head_size:].sum() * inclusion[head_size:].sum()
    feature_count = config.embedding_size if config.tied_output else config.hidden_size
    return logit_count * (feature_count + config.logit_latent_size)


def _build_result(throughput: float, flops_per_item: float, gflops_before: float) -> Result:
    if torch.cuda.is_initialized():  # the bound is defined by the CPU's float32 speed, so a GPU has none
        return {"throughput": throughput, "peak_gb": torch.cuda.max_memory_allocated() / 2**30}
    gflops = (gflops_before + measure_cpu_gflops()) / 2
    bound = 1e9 * gflops / flops_per_item
    return {"throughput": throughput, "bound": bound, "gflops": gflops, "peak_gb": read_memory_gb()}
