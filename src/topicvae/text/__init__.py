"""Tokenization, vocabulary selection and word counts. Nothing here imports torch."""
