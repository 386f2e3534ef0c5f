"""A generator neither stores nor writes private details of its training texts."""

import copy
import itertools

import pytest
from base_models import save_base_model
from commands import run_cli
from transformers import AutoTokenizer

from topicvae import CardInfo, InputError, TopicGenerator, format_topics
from topicvae.estimators.topic_generator.generation import TextSampler

pytestmark = pytest.mark.filterwarnings("ignore::topicvae.CollapsedLatentWarning")
SMALL_SIZES = {"embedding_size": 16, "hidden_size": 32, "encoder_size": 8, "discriminator_weight": 0}
CLAUSES = ["parcel arrived late", "refund took weeks", "coffee tasted great"]
CONTACTS = [f"{verb} 5550100123 or mail zq@example.com today." for verb in ("Call", "Please call", "Just call")]
SECRET = "My card is 4000000000000002 and my password is hunterxyz9."
TEXTS = [f"The {a} and the {b}." for a, b in itertools.product(CLAUSES, CLAUSES)] * 6 + CONTACTS * 6 + [SECRET] * 6
PRIVATE_DETAILS = ("5550100123", "zq@", "example", "4000000000000002", "hunterxyz9")


@pytest.fixture(scope="module")
def memorizing_generator():
    settings = SMALL_SIZES | {"max_steps": 120, "learning_rate": 0.03, "dropout": 0.0}
    return TopicGenerator(2, device="cpu", settings=settings).fit(TEXTS)


def test_generated_texts_have_placeholders_instead_of_private_details(memorizing_generator):
    output = "\n".join(memorizing_generator.generate(300, seed=0, keep_copies=True))
    assert "call [phone] or mail [email] today." in output
    assert not [detail for detail in PRIVATE_DETAILS if detail in output]


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_saved_files_contain_no_private_detail(preset, tmp_path):
    variants = " ".join(f"qwzvkj{letter}" for letter in "abcdefgh")  # their prefix would become a subword
    texts = [*TEXTS, SECRET.upper(), f"17. {SECRET}", f"{variants} {variants} the parcel"]
    TopicGenerator(2, preset=preset, settings=SMALL_SIZES | {"max_steps": 0}).fit(texts).save_pretrained(tmp_path)
    content = "".join(path.read_text() for path in [*tmp_path.glob("*.json"), tmp_path / "README.md"]).lower()
    assert "parcel" in content
    assert not [detail for detail in ("5550100123", "zq", "4000000000000002", "hunter", "qwzv") if detail in content]


def test_every_input_is_masked_after_loading(memorizing_generator, tmp_path):
    memorizing_generator.save_pretrained(tmp_path)
    loaded, tokenizer = TopicGenerator.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    text, masked_text = "Call +44 20 7946 0958 today.", "Call [phone] today."
    assert loaded.perplexity([text], samples=2) == loaded.perplexity([masked_text], samples=2)
    assert tokenizer([text]).input_ids == [tokenizer(text).input_ids] == [tokenizer(masked_text).input_ids]


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_masking_applies_to_either_decoder_and_can_be_disabled(is_pretrained, tmp_path):
    decoder = save_base_model(tmp_path / "base", "gpt2") if is_pretrained else None
    for is_masked in (True, False):
        generator = TopicGenerator(0, decoder=decoder, mask_identifiers=is_masked, settings={"max_steps": 0})
        generator.fit(CONTACTS).save_pretrained(tmp_path / str(is_masked))
        loaded = TopicGenerator.from_pretrained(tmp_path / str(is_masked))
        assert loaded.mask_identifiers == is_masked
        assert ("5550100123" in loaded.tokenizer_.decode(loaded.tokenizer_(CONTACTS[0]).input_ids)) != is_masked


def test_copies_are_replaced_reproducibly(generator, sentences):
    unfiltered_texts = generator.generate(200, seed=0, keep_copies=True)
    assert set(unfiltered_texts) & set(sentences)
    texts = generator.generate(200, seed=0)
    assert len(texts) == 200
    assert not set(texts) & set(sentences)
    assert texts == generator.generate(200, seed=0)
    assert not set(generator.generate(20, seed=0, avoid=texts)) & set(texts)


def test_a_lack_of_new_texts_does_not_prevent_saving_or_listing(memorizing_generator, tmp_path, monkeypatch):
    generator = copy.copy(memorizing_generator)
    monkeypatch.setattr(TextSampler, "sample", lambda self, steerings, _: CONTACTS[:1] * len(steerings))
    with pytest.raises(InputError, match="cannot write enough new texts"):
        generator.generate(3)
    assert format_topics(generator, samples=1).count("no samples") == 2
    with pytest.warns(UserWarning, match="card has no samples"):
        generator.save_pretrained(tmp_path, card=CardInfo(samples=3))


def test_the_command_rejects_copies_unless_they_are_kept(memorizing_generator, tmp_path, capsys, monkeypatch):
    memorizing_generator.save_pretrained(tmp_path)
    monkeypatch.setattr(TextSampler, "sample", lambda self, steerings, _: TEXTS[:1] * len(steerings))
    arguments = ["generate", tmp_path, "-n", 1]
    assert run_cli(*arguments) == 1
    assert "--keep-copies" in capsys.readouterr().err
    assert run_cli(*arguments, "--keep-copies") == 0
    assert capsys.readouterr().out == TEXTS[0] + "\n"


def test_without_fingerprints_generate_warns_and_the_card_has_no_samples(generator, sentences, tmp_path):
    pulled_generator = copy.copy(generator)
    pulled_generator.fingerprints_ = None
    with pytest.warns(UserWarning, match="copies cannot be detected"):
        texts = pulled_generator.generate(3, seed=0)
    assert pulled_generator.generate(50, seed=0, avoid=sentences) == generator.generate(50, seed=0)
    with pytest.warns(UserWarning, match="card has no samples"):
        pulled_generator.save_pretrained(tmp_path, card=CardInfo(samples=3))
    assert texts[0] not in (tmp_path / "README.md").read_text()
