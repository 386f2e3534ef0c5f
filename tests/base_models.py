"""Tiny, randomly initialized causal language models, with a byte-level or a SentencePiece-style tokenizer."""

import torch
from synthetic_corpora import make_two_topic_corpus
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, TokenizersBackend

from topicvae import FetLmConfig
from topicvae.models.modeling_fetlm import FetLmForCausalLM

MAX_POSITIONS = 48
DECODERS = ("lstm", "gpt2", "llama", "granite")


def build_fetlm(decoder, **fields):
    """Return a 20-token FET-LM with one of `DECODERS`, and weights large enough for every input to affect it."""
    sizes = dict.fromkeys(["embedding_size", "encoder_size", "hidden_size", "topic_hidden_size"], 8)
    sizes |= {"vocab_size": 20, "bag_size": 12, "num_topics": 3, "sequence_size": 4, "flow_layers": 2}
    sizes |= {"topic_encoder": "lsa", "topic_logits": True, "discriminator_texts": 2}
    if decoder == "lstm":
        sizes |= {"tied_output": True, "common_tokens": 8}
    else:
        base_config = {"model_type": decoder, "vocab_size": 20, "hidden_size": 8, "intermediate_size": 8}
        base_config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": MAX_POSITIONS}
        sizes["base_config"] = base_config | {"bos_token_id": 1, "eos_token_id": 2}
    model = FetLmForCausalLM(FetLmConfig(**sizes | fields))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.4)
    return model.eval()


def save_base_model(directory, architecture, texts=None):
    """Save a "gpt2" or "llama" model with its tokenizer and a model card, and return `directory`.

    GPT-2 has byte-level tokens and a single special token. Llama has subword tokens, and more logits than tokens.
    Each word of `texts`, by default the two-topic corpus, is a single token and can therefore be a topic word.
    """
    tokenizer = _train_tokenizer(architecture, texts or make_two_topic_corpus()[0])
    config_fields = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "initializer_range": 0.2,
        "max_position_embeddings": MAX_POSITIONS,
        "bos_token_id": 0,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if architecture == "gpt2":
        config = GPT2Config(vocab_size=len(tokenizer), **config_fields)
    else:
        config = LlamaConfig(vocab_size=len(tokenizer) + 5, intermediate_size=48, **config_fields)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    (directory / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return directory


def save_chat_model(directory):
    """Save a Llama model whose chat template keeps only the end of the last message, and return `directory`."""
    save_base_model(directory, "llama")
    (directory / "chat_template.jinja").write_text("{{ messages[-1].content[-40:] }}")
    return directory


def _train_tokenizer(architecture, texts):
    tokenizer = Tokenizer(models.BPE())
    if architecture == "gpt2":
        # GPT-2's pattern would split the synthetic words at their digits.
        word_splitter = pre_tokenizers.Split(Regex(r" ?\w+"), "isolated")
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([word_splitter, byte_level])
        tokenizer.decoder = decoders.ByteLevel()
        special_tokens = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"}
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        texts = [f" {text}" for text in texts]
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()])
        tokenizer.decoder = decoders.Metaspace()
        special_tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        alphabet = []
    trainer = trainers.BpeTrainer(
        special_tokens=[AddedToken(token, normalized=architecture == "gpt2") for token in special_tokens.values()],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return TokenizersBackend(tokenizer_object=tokenizer, **special_tokens)
