"""Measure how well the latents of a `TopicGenerator` predict labels that it was not trained on.

Every row fits a linear classifier to the latents, except for a baseline that uses as many LSA features. The default row
also saves a t-SNE projection of them. With --style-transfer, each row instead moves one dimension of z_s to flip a
binary label. The validation split selects the dimension and its value.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from itertools import product
from statistics import fmean

import numpy as np
import torch
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.manifold import TSNE
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import Normalizer

from topicvae import FetLmConfig, TopicGenerator, metrics
from topicvae.estimators.evaluation import compute_latent_features
from topicvae.estimators.topic_generator.batching import iter_latents
from topicvae.estimators.topic_generator.tokenization import encode_passages

from .corpora import CorpusLoader, Split
from .generator_protocol import format_row_name, score_transfer, train_classifier
from .runner import Experiment, Result, create_parser, run_experiments

# By row name, the number of topics and the settings.
VARIANTS = {
    "default": (50, {}),
    "BiLSTM only": (50, {"lexical_size": 0}),
    "BiLSTM only, 20 free nats": (50, {"lexical_size": 0, "free_nats": 20}),
    "BiLSTM only, 20 free nats, no topics": (0, {"lexical_size": 0, "free_nats": 20}),
}
LABEL_COUNT = 20_000
PAPER_LABEL_COUNT = 2000
PROJECTED_TEXT_COUNT = 1000
TRANSFER_TEXT_COUNT = 200
TRANSFER_MAGNITUDES = (4.0, 8.0)
SAMPLED_TOPIC_COUNT = 4
POSITIVE_EXAMPLE = "the food was great and the staff was friendly ."
NEGATIVE_EXAMPLE = "i will never go back to this hotel ."


@torch.no_grad()
def sample_latent_features(generator: TopicGenerator, texts: Sequence[str]) -> np.ndarray:
    """Return the features of `compute_latent_features` for one posterior sample of each text, instead of the mean."""
    model, passages = generator.model_, encode_passages(generator.tokenizer_, texts)
    features = np.empty((len(texts), model.config.num_topics + model.config.sequence_size), np.float32)
    torch.manual_seed(0)
    for row_indices, latents in iter_latents(model, passages, sample=True):
        features[row_indices] = torch.cat([latents.z_topic.sqrt(), latents.z_sequence], dim=1).cpu().numpy()
    return features


def evaluate_features(train_features: np.ndarray, labeled: Split, test_features: np.ndarray, test: Split) -> Result:
    """Return the test accuracy from all labels, from the first 2,000, and its mean over all disjoint sets of 2,000."""
    label_sets = [slice(start, start + PAPER_LABEL_COUNT) for start in range(0, len(labeled), PAPER_LABEL_COUNT)]
    accuracies = [
        metrics.latent_accuracy(train_features[rows], labeled.labels[rows], test_features, test.labels)["accuracy"]
        for rows in label_sets
    ]
    scores = metrics.latent_accuracy(train_features, labeled.labels, test_features, test.labels)
    return scores | {"few_label_accuracy": accuracies[0], "mean_few_label_accuracy": fmean(accuracies)}


def measure_lsa(loader: CorpusLoader, name: str) -> Result:
    """Return the accuracies for as many LSA features as the default model has latents."""
    labeled, test = loader.load_split(name).sample(LABEL_COUNT), loader.load_split(name, "test")
    svd = TruncatedSVD(FetLmConfig.num_topics + FetLmConfig.sequence_size, random_state=0)
    lsa = make_pipeline(TfidfVectorizer(sublinear_tf=True, min_df=5), svd, Normalizer())
    return evaluate_features(lsa.fit_transform(labeled.texts), labeled, lsa.transform(test.texts), test)


def evaluate_transfer(
    generator: TopicGenerator, classifier: Pipeline, split: Split, dimension: int, value: float | None
) -> Result:
    """Set one dimension of each text's z_s to the value of the opposite label, and decode the text again.

    Args:
        generator: The trained generator.
        classifier: A binary classifier from `train_classifier`.
        split: The texts to sample from.
        dimension: The index in z_s.
        value: The value that represents the classifier's second class. The first class has `-value`. With None, each
            text keeps its own value, which measures plain reconstruction.

    Returns:
        The fractions of texts whose label is flipped, that retain half of their content words, and that do both.
    """
    sample = split.sample(TRANSFER_TEXT_COUNT)
    if value is None:
        targets = generator.latents(sample.texts)[1][:, dimension].tolist()
    else:
        targets = [value if label == classifier.classes_[0] else -value for label in sample.labels]
    transferred_texts = [
        generator.traverse(dimension, [target], like=text)[0]
        for text, target in zip(sample.texts, targets, strict=True)
    ]
    return score_transfer(classifier, sample, transferred_texts)


def measure_style_transfer(generator: TopicGenerator, train: Split, validation: Split, test: Split) -> Result:
    """Select a dimension and its value on `validation`, and return the scores on `test` with sample texts."""
    classifier = train_classifier(train)
    is_second_class = np.array(validation.labels) == classifier.classes_[1]
    _, z_sequence = generator.latents(validation.texts)
    correlations = np.corrcoef(is_second_class, z_sequence.T)[0, 1:]
    dimension = int(np.abs(correlations).argmax())
    value = max(
        np.copysign(TRANSFER_MAGNITUDES, correlations[dimension]),
        key=lambda value: evaluate_transfer(generator, classifier, validation, dimension, value)[
            "flipped_and_retained"
        ],
    )

    samples = {}
    if generator.num_topics:
        top_words = generator.topics(5)
        samples["topics"] = [
            f"[{' '.join(top_words[topic])}] {generator.generate(topic=topic, seed=0, keep_copies=True)[0]}"
            for topic in np.argsort(-generator.shares())[:SAMPLED_TOPIC_COUNT].tolist()
        ]
    samples["interpolation"] = generator.interpolate(POSITIVE_EXAMPLE, NEGATIVE_EXAMPLE, steps=5)
    samples["traversal"] = generator.traverse(dimension, np.linspace(-value, value, 5), like=POSITIVE_EXAMPLE)
    scores = evaluate_transfer(generator, classifier, test, dimension, value)
    scores["retained_without_change"] = evaluate_transfer(generator, classifier, test, dimension, None)["retained"]
    return scores | {"dimension": dimension, "value": value, "samples": samples}


def measure_variant(
    loader: CorpusLoader, name: str, variant: str, seed: int, *, steps: int, style_transfer: bool
) -> Result:
    """Train one model, and return the accuracy of linear classifiers on its latents."""
    train, test = loader.load_split(name), loader.load_split(name, "test")
    num_topics, settings = VARIANTS[variant]
    settings = settings | {"common_tokens": 0, "max_steps": steps}
    generator = TopicGenerator(num_topics, seed=seed, settings=settings).fit(train.texts)

    labeled = train.sample(LABEL_COUNT)
    train_features, test_features = (compute_latent_features(generator, split.texts) for split in (labeled, test))
    result = generator.latent_use_ | evaluate_features(train_features, labeled, test_features, test)
    for latent, columns in {"topic": slice(num_topics), "sequence": slice(num_topics, None)}.items():
        if train_features[:, columns].size:
            result[f"{latent}_latent_accuracy"] = metrics.latent_accuracy(
                train_features[:, columns], labeled.labels, test_features[:, columns], test.labels
            )["accuracy"]
    few_labeled = labeled.take(PAPER_LABEL_COUNT)
    train_samples, test_samples = (sample_latent_features(generator, split.texts) for split in (few_labeled, test))
    result["sample_accuracy"] = evaluate_features(train_samples, few_labeled, test_samples, test)["accuracy"]

    if style_transfer:
        result |= measure_style_transfer(generator, train, loader.load_split(name, "validation"), test)
    elif variant == "default" and seed == 0:
        points = TSNE(random_state=0).fit_transform(train_features[:PROJECTED_TEXT_COUNT]).astype(float).round(1)
        result["projection"] = {"points": points.tolist(), "labels": labeled.labels[:PROJECTED_TEXT_COUNT]}
    return result


def build_parser() -> argparse.ArgumentParser:
    """Build the command-line parser."""
    parser = create_parser(__doc__)
    parser.add_argument("--corpus", default="yelp", metavar="NAME", help="default: %(default)s")
    parser.add_argument("--style-transfer", action="store_true", help="requires two labels and a validation split")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], metavar="N", help="default: 0")
    parser.add_argument("--steps", type=int, default=1200, help="training steps (default: %(default)s)")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the experiment."""
    args = build_parser().parse_args(argv)
    loader = CorpusLoader.from_arguments(args)
    settings = {"steps": args.steps, "style_transfer": args.style_transfer}
    rows = {} if args.style_transfer else {"LSA": partial(measure_lsa, loader, args.corpus)}
    for variant, seed in product(VARIANTS, args.seeds):
        rows[format_row_name(variant, seed)] = partial(measure_variant, loader, args.corpus, variant, seed, **settings)
    run_experiments([Experiment(f"latents-{args.corpus}", rows, settings)], args)


if __name__ == "__main__":
    main()
