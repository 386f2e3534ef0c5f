"""The saved models in fixtures/, which every later release must open. Their texts come from synthetic_corpora.py.

For a new format version, run `python tests/released_models.py dcetm-5 dcetm-5-static`. Never regenerate a fixture.
"""

import json
import shutil
import sys
import tempfile
from itertools import compress
from pathlib import Path

from base_models import save_base_model
from embedding_models import save_static_model
from synthetic_corpora import FOOTER, make_hierarchical_corpus, make_tickets, make_two_topic_corpus

import topicvae

FIXTURES = Path(__file__).parent / "fixtures"
TEXTS = ["The soup was near the bread.", "fine1w2 broad0w1 fine1w3 comet", "Is this orbit like that fine9w1?"]


def get_estimator_class(name):
    return topicvae.TopicModel if name.startswith("dcetm") else topicvae.TopicGenerator


def compute_outputs(model):
    """Return numeric and textual outputs that depend on no random state."""
    if isinstance(model, topicvae.TopicModel):
        numbers = {"transform": model.transform(TEXTS), "parents": model.parents(0), "shares": model.shares(0)}
        numbers["topic_word"] = model.topic_word(-1)[:, :20]
        words = {"vocabulary": model.vocabulary_[:20]}
        if model.model_.config.edits:
            words |= {"topics": model.topics(0, 3), "custom_names": model.tree_.custom_names}
            words["assignments"] = topicvae.assign(model, make_hierarchical_corpus(40)[0])["topic_0"]
        if model.model_.config.static_embeddings:
            tickets = [f"Customer service lost my parcels.{FOOTER}", "The reimbursement", "Saturn is not a comet"]
            numbers["tickets"] = model.transform(tickets)
            words["is_outlier"] = topicvae.assign(model, tickets)["is_outlier"]
    else:
        numbers = dict(zip(["z_topic", "z_sequence"], model.latents(TEXTS), strict=True))
        inputs = model.tokenizer_(TEXTS[:1], return_tensors="pt")
        numbers["logits"] = model.model_(**inputs, use_posterior=True).logits[0, :, :20]
        words = {"topics": model.topics(3), "texts": [model.traverse(0, [1], topic=topic) for topic in (0, 1)]}
    return {"numbers": {name: value.tolist() for name, value in numbers.items()}, "words": words}


def create_fixture(name):
    (directory := FIXTURES / name).mkdir()
    preset, sizes = "paper" if name.endswith("paper") else "default", {"embedding_size": 16, "hidden_size": 16}
    if name.endswith("static"):
        with tempfile.TemporaryDirectory() as temporary_directory:
            embedding_model = save_static_model(Path(temporary_directory) / "tiny")
            model = topicvae.TopicModel([4, 2], embedding_model=embedding_model, settings=sizes | {"feature_size": 8})
            model.fit([text + FOOTER * (row % 2) for row, text in enumerate(make_tickets()[0])])
    elif name.startswith("dcetm") and preset == "paper":
        switches = dict.fromkeys(["untied_embeddings", "learn_layer_weights", "post_norm"], True)
        settings = sizes | switches | {"shape_head": "reciprocal", "max_steps": 200}
        model = topicvae.TopicModel([12, 4], preset=preset, settings=settings).fit(make_hierarchical_corpus()[0])
    elif name.startswith("dcetm"):
        model = topicvae.TopicModel(
            [12, 4], preset=preset, embedding_model=None, settings=sizes | {"feature_size": 16, "max_steps": 70}
        )
        model.fit(texts := make_hierarchical_corpus()[0])
        model.rename(0, 5, "Five").merge_topics(0, [3, 5, 7]).split_topic(0, 3, texts).split_topic(1, 0, texts)
        model.move_topic(0, 1, 2).delete_topic(0, 9).partial_fit(make_two_topic_corpus(100)[0])
    elif name.endswith(("gpt2", "llama")):
        # The tokenizer has no single token for the words of one topic.
        texts, topics = make_two_topic_corpus()
        base = save_base_model(directory / "base", name.split("-")[-1], list(compress(texts, topics)))
        settings = {"encoder_size": 8, "topic_hidden_size": 8, "sequence_size": 4, "flow_layers": 2, "adapter_rank": 2}
        model = topicvae.TopicGenerator(2, decoder=base, settings=settings | {"learning_rate": 0.01})
        model.fit([text.replace(", ", ",\n") for text in texts])
        model.save_pretrained(directory / "adapter-only", adapter_only=True)
        state_path = directory / "adapter-only" / "topic_generator.json"
        state_path.write_text(state_path.read_text().replace(str(base.resolve()), "base"))
    else:
        sizes |= {"encoder_size": 8, "topic_hidden_size": 8, "sequence_size": 4, "flow_layers": 2}
        sizes |= {"common_tokens": 16} if preset == "default" else {}
        model = topicvae.TopicGenerator(2, preset=preset, settings=sizes | {"max_steps": 300, "learning_rate": 0.02})
        model.fit(make_two_topic_corpus()[0])
    with tempfile.TemporaryDirectory() as temporary_directory:
        model.save_pretrained(temporary_directory)
        shutil.copytree(temporary_directory, directory, dirs_exist_ok=True)
    for unused_file in [*directory.rglob("*.py"), *directory.rglob("*.md")]:  # the package reads neither code nor card
        unused_file.unlink()
    (directory / "expected.json").write_text(json.dumps(compute_outputs(model)) + "\n")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        create_fixture(argument)
