"""Compare a generator with a prompted instruction model, on the finest topics of the default `TopicModel`."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from statistics import fmean

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from topicvae import TopicModel, synthetic_rows
from topicvae.estimators.topic_generator.presets import CONSTANT_SETTINGS
from topicvae.estimators.topic_model.assignment import assign_paths
from topicvae.metrics.generated_texts import compute_bigram_statistics, split_words
from topicvae.training.runtime import tune_allocator

from .cached_generators import CachedGenerator, create_generator_parser
from .corpora import Split
from .generator_protocol import compute_text_statistics, compute_topic_labels, train_classifier
from .measurement import time_call
from .runner import Experiment, Result, run_experiments

INSTRUCTION_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# By corpus, what the prompts call a text, and the maximum number of new tokens.
TEXT_TYPES = {"ag_news": ("short news item", 72), "banking77": ("customer question to a bank", 40)}
TOPIC_COUNT, TEXTS_PER_TOPIC, EXAMPLE_COUNT = 25, 8, 3
TOPICS_PER_BATCH = 5
SAMPLING_OPTIONS = ({}, {"temperature": 0.7}, {"temperature": 0.7, "strength": 1.5})  # as many as there are prompts

type Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Topic:
    """A finest topic, with its majority `label`, its most typical texts, and a random sample of its texts."""

    index: int
    name: str
    terms: str
    label: str
    examples: list[str]
    real_texts: list[str]


def build_instruction_prompt(topic: Topic, text_type: str) -> Messages:
    """Describe the topic in one message, and ask for a text."""
    examples = "".join(f"- {example}\n" for example in topic.examples)
    request = (
        f"Topic: {topic.name}\nKey terms: {topic.terms}\nExamples:\n{examples}\n"
        f"Write one new {text_type} on this topic, in the style of the examples. Reply with that text only."
    )
    return [{"role": "user", "content": request}]


def build_dialogue_prompt(topic: Topic, text_type: str) -> Messages:
    """Present the examples as the model's answers to earlier requests."""
    requests = [f"Write a {text_type} about {topic.name}. Key terms: {topic.terms}."]
    requests += ["Write a different one on the same topic."] * len(topic.examples)
    messages = [{"role": "user", "content": requests[0]}]
    for example, request in zip(topic.examples, requests[1:], strict=True):
        messages += [{"role": "assistant", "content": example}, {"role": "user", "content": request}]
    return messages


def build_list_prompt(topic: Topic, text_type: str) -> Messages:
    """Start the model's answer with a numbered list of the examples, whose next item it writes."""
    request = f"List ten different examples of a {text_type} about {topic.name}. Key terms: {topic.terms}."
    items = "".join(f"{number}. {example}\n" for number, example in enumerate(topic.examples, 1))
    answer = f"{items}{len(topic.examples) + 1}."
    return [{"role": "user", "content": request}, {"role": "assistant", "content": answer}]


PROMPTS = {"instruction": build_instruction_prompt, "dialogue": build_dialogue_prompt, "list": build_list_prompt}


def select_topics(topic_model: TopicModel, train: Split) -> list[Topic]:
    """Return evenly spaced active topics of the finest layer."""
    paths, names, terms = assign_paths(topic_model, train.texts), topic_model.names(), topic_model.topics()
    labels, topics = compute_topic_labels(paths.topics[0], train), []
    for position in np.linspace(0, len(labels) - 1, min(TOPIC_COUNT, len(labels)), dtype=int):
        index = list(labels)[position]
        rows = np.flatnonzero(paths.topics[0] == index)
        examples = train.select(rows[np.argsort(-paths.typicality[0, rows], kind="stable")[:EXAMPLE_COUNT]]).texts
        examples = [" ".join(example.split()) for example in examples]
        real_texts = train.select(rows).sample(TEXTS_PER_TOPIC).texts
        topics.append(Topic(index, names[index], ", ".join(terms[index]), labels[index], examples, real_texts))
    return topics


class InstructionModel:
    """The baseline. It reads each prompt once for all texts of the topic, and samples like a generator."""

    def __init__(self, max_new_tokens: int) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(INSTRUCTION_MODEL, padding_side="left")
        self.model = AutoModelForCausalLM.from_pretrained(INSTRUCTION_MODEL, dtype=torch.float32)
        self.max_new_tokens = max_new_tokens

    @torch.inference_mode()
    def generate_texts(self, conversations: Sequence[Messages]) -> list[str]:
        """Return `TEXTS_PER_TOPIC` consecutive texts for each conversation. A list item ends with its line."""
        tokenizer, is_list = self.tokenizer, conversations[0][-1]["role"] == "assistant"
        stop_ids = [tokenizer.eos_token_id]
        if is_list:
            stop_ids += [token_id for token, token_id in tokenizer.get_vocab().items() if "Ċ" in token]  # a line feed
        torch.manual_seed(0)
        texts = []
        for batch in batched(conversations, TOPICS_PER_BATCH):
            inputs = tokenizer.apply_chat_template(
                list(batch),
                add_generation_prompt=not is_list,
                continue_final_message=is_list,
                padding=True,
                return_tensors="pt",
            )
            mask = inputs.attention_mask[:, :-1]
            positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
            cache = self.model.base_model(inputs.input_ids[:, :-1], mask, positions, use_cache=True).cache
            cache.batch_repeat_interleave(TEXTS_PER_TOPIC)
            output_ids = self.model.generate(
                **{name: values.repeat_interleave(TEXTS_PER_TOPIC, dim=0) for name, values in inputs.items()},
                cache=cache,
                do_sample=True,
                temperature=CONSTANT_SETTINGS["pretrained"]["temperature"],
                top_k=0,
                min_new_tokens=2,
                max_new_tokens=self.max_new_tokens,
                eos_token_id=stop_ids,
            )
            texts += tokenizer.batch_decode(output_ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return [" ".join(text.split()) for text in texts]


type Method = Callable[[CachedGenerator, TopicModel, list[Topic]], tuple[list[str], float | None]]


def run_prompt(name: str, cached: CachedGenerator, _: TopicModel, topics: list[Topic]) -> tuple[list[str], float]:
    """Return the texts of the instruction model with the prompt `name`, and the seconds that they took."""
    text_type, max_new_tokens = TEXT_TYPES[cached.corpus]
    conversations = [PROMPTS[name](topic, text_type) for topic in topics]
    return time_call(InstructionModel(max_new_tokens).generate_texts, conversations)


def run_generate(cached: CachedGenerator, tree: TopicModel, topics: list[Topic]) -> tuple[list[str], float]:
    """Return the texts of one `generate` call per topic, and the seconds that they took."""
    generate = partial(cached.load_generator().generate, TEXTS_PER_TOPIC, tree=tree, layer=0)
    return time_call(lambda: [text for topic in topics for text in generate(topic=topic.index, seed=topic.index)])


def run_synthetic_rows(
    cached: CachedGenerator, tree: TopicModel, topics: list[Topic], **options: float
) -> tuple[list[str], float]:
    """Return the texts of one `synthetic_rows` call, ordered by topic, and the seconds that it took."""
    shares, row_count = {topic.index: 1 for topic in topics}, len(topics) * TEXTS_PER_TOPIC
    rows, seconds = time_call(
        synthetic_rows, cached.load_generator(), row_count, shares=shares, tree=tree, layer=0, seed=0, **options
    )
    return [rows["text"][row] for row in np.argsort(rows["topic"], kind="stable")], seconds


def get_real_texts(_: CachedGenerator, __: TopicModel, topics: list[Topic]) -> tuple[list[str], None]:
    """Return training texts of the topics, as a reference."""
    return [text for topic in topics for text in topic.real_texts], None


def measure_method(cached: CachedGenerator, method: Method) -> Result:
    """Score the texts of `method`. Variety falls with length, so it is measured up to the corpus's mean length."""
    tune_allocator()  # as the commands do
    train = cached.load_train()
    topic_model = TopicModel().fit(train.texts)
    topics = select_topics(topic_model, train)
    texts, seconds = method(cached, topic_model, topics)
    labels = [topic.label for topic in topics for _ in range(TEXTS_PER_TOPIC)]
    mean_length = round(fmean(len(split_words(text)) for text in train.texts))
    truncated_texts = [" ".join(split_words(text)[:mean_length]) for text in texts]
    return {
        "topic_accuracy": train_classifier(train).score(texts, labels),
        **compute_text_statistics(texts, train.texts),
        "distinct_bigrams": compute_bigram_statistics(truncated_texts)["distinct_bigrams"],
        "texts_per_second": seconds and len(texts) / seconds,
        "samples": {topics[0].name: texts[:2]} if seconds else {},
    }


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser."""
    parser = create_generator_parser(__doc__)
    parser.add_argument("--corpora", nargs="+", choices=TEXT_TYPES, default=list(TEXT_TYPES), help="default: both")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiment."""
    args = build_parser().parse_args(argv)
    methods = {f"{name} prompt": partial(run_prompt, name) for name in PROMPTS}
    methods["generate"] = run_generate
    for options in SAMPLING_OPTIONS:
        name = ", ".join(["synthetic_rows", *(f"{option} {value}" for option, value in options.items())])
        methods[name] = partial(run_synthetic_rows, **options)
    methods["real text"] = get_real_texts
    experiments = []
    for corpus in args.corpora:
        cached = CachedGenerator.from_arguments(args, corpus)
        rows = {name: partial(measure_method, cached, method) for name, method in methods.items()}
        experiments.append(Experiment(f"prompting-{corpus}", rows, {"options": args.options}))
    run_experiments(experiments, args)


if __name__ == "__main__":
    main()
