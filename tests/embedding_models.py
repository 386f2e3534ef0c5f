"""Tiny embedding models in which the words of one subject have similar vectors."""

import string

import numpy as np
import torch
from synthetic_corpora import TICKET_WORDS, TOPIC_WORDS
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

EMBEDDING_SIZE = 32
SUBJECTS = [*TICKET_WORDS.values(), *TOPIC_WORDS]


def build_vocabulary():
    """Return a WordPiece tokenizer and its vectors. Letters, which spell all other words, have short vectors."""
    rng = np.random.default_rng(0)
    words = [word for subject in SUBJECTS for word in subject]
    tokens = ["[UNK]", "[PAD]", *words, "not", *string.ascii_lowercase]
    tokens += [f"##{letter}" for letter in string.ascii_lowercase]
    vectors = rng.normal(scale=0.0002, size=(len(tokens), EMBEDDING_SIZE))
    subject_ids = np.repeat(np.arange(len(SUBJECTS)), [len(subject) for subject in SUBJECTS])
    vectors[2 : 2 + len(words)] = np.eye(EMBEDDING_SIZE)[subject_ids] + rng.normal(0, 0.1, (len(words), EMBEDDING_SIZE))
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    return tokenizer, vectors.astype(np.float32)


def save_static_model(directory):
    from model2vec import StaticModel

    tokenizer, vectors = build_vocabulary()
    StaticModel(vectors, tokenizer).save_pretrained(directory)
    return directory


def save_sentence_model(directory):
    """Save a transformer whose random layer barely changes the vectors. sentence-transformers adds mean pooling."""
    from transformers import BertConfig, BertModel, TokenizersBackend

    tokenizer, vectors = build_vocabulary()
    sizes = {"hidden_size": EMBEDDING_SIZE, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = BertModel(BertConfig(vocab_size=len(vectors), initializer_range=1e-5, layer_norm_eps=0.01, **sizes))
    model.embeddings.word_embeddings.weight.data = torch.from_numpy(vectors)
    model.save_pretrained(directory)
    TokenizersBackend(tokenizer_object=tokenizer, pad_token="[PAD]", model_max_length=512).save_pretrained(directory)
    return directory
