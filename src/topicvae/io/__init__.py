"""Readers and writers of tables and files. This package imports neither torch nor transformers."""
