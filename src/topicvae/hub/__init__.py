"""Model directories, model cards and Hub repositories. Only `serialization` imports torch."""
