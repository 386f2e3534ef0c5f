"""Generated and edited model cards."""

import html
import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from topicvae import CardInfo, InputError, TopicModel, score
from topicvae.hub.model_card import CardContent, render_card
from topicvae_cli import main

MARKUP_TEXTS = [
    "<script>alert(1)</script>",
    "a | b\n---\nlicense: mit\n# title",
    "![x](http://a.example/x.png) www.example.com me@example.com",
    "__init__ *x* `y` ~~z~~ $x$ &amp; :smile: \\",
    "{{ 7 * 7 }} {% raw %} !!python/object: -->",
]


@pytest.fixture
def directory(model_directory, tmp_path):
    return shutil.copytree(model_directory, tmp_path / "tree")


def read_card_metrics(directory):
    return {
        result.metric_type: result.metric_value for result in ModelCard.load(directory / "README.md").data.eval_results
    }


@pytest.mark.parametrize("text", MARKUP_TEXTS)
def test_user_text_is_escaped(text):
    content = CardContent(
        architecture="FET-LM",
        task="text-generation",
        language="no",
        metrics={"npmi": 0.5},
        settings={"note": text},
        topics=[(0, 1.0, [text])],
        samples=[text],
    )
    card, line = ModelCard(render_card(content, CardInfo(dataset=text), "org/model", "0")), " ".join(text.split())
    assert (card.data.language, card.data.license, card.data.eval_results[0].dataset_name) == ("no", None, line)
    page, escaped_line = (
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(card.text),
        html.escape(line),
    )
    assert page.count(f"<td>{escaped_line}</td>") == 3
    assert f"<h1>FET-LM on {escaped_line}</h1>" in page


def test_scores_are_dropped_when_weights_change(directory, texts):
    model = TopicModel.from_pretrained(directory)
    scores = score(model, texts[:100])
    assert read_card_metrics(directory) == pytest.approx({"topic_diversity": scores["topic_diversity"]}, rel=1e-3)
    model.save_pretrained(directory, card=CardInfo(dataset="org/synthetic", scores=scores))
    model = TopicModel.from_pretrained(directory)
    model.save_pretrained(directory)
    names = ("perplexity", "npmi", "topic_diversity", "path_agreement")
    assert read_card_metrics(directory) == pytest.approx({name: scores[name] for name in names}, rel=1e-3)

    model.model_.decoder.word_bias.data[0] += 1
    model.save_pretrained(directory)
    assert read_card_metrics(directory).keys() == {"topic_diversity"}
    assert ModelCard.load(directory / "README.md").data.datasets == ["org/synthetic"]
    model.fit(texts[:100]).save_pretrained(directory)
    assert "synthetic" not in (directory / "README.md").read_text()


def test_edited_card_is_kept_and_pushed(hub, directory, texts):
    card = directory / "README.md"
    card.write_text(edited := card.read_text().replace("## Limits", "My words.\n\n## Limits"))
    TopicModel.from_pretrained(directory).save_pretrained(directory)
    assert main(["push", str(directory), "org/tree", "--license", "mit"]) == 1
    assert main(["push", str(directory), "org/tree"]) == 0
    TopicModel.from_pretrained("org/tree").push_to_hub("copy")
    assert "README.topicvae.md" not in hub.models["tester/copy"].get_files()
    pushed = hub.models["tester/copy"].get_files()["README.md"].decode()
    assert "My words." in pushed
    assert 'name = "tester/copy"' in pushed

    with pytest.warns(UserWarning, match="README.topicvae.md"):
        TopicModel(3).fit(texts[:100]).save_pretrained(directory)
    assert card.read_text() == edited
    assert TopicModel.from_pretrained(directory).card_.text is None  # it describes another model


def test_samples_are_included_only_on_request(generator, generator_directory, topic_model, tmp_path):
    assert "## Samples" not in (generator_directory / "README.md").read_text()
    type(generator).from_pretrained(generator_directory).save_pretrained(tmp_path, card=CardInfo(samples=3))
    assert all(text in (tmp_path / "README.md").read_text() for text in generator.generate(3, seed=0))
    with pytest.raises(InputError, match="no samples"):
        topic_model.save_pretrained(tmp_path / "tree", card=CardInfo(samples=3))
