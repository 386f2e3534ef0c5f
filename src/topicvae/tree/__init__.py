"""The topic hierarchy as plain data, with its names and its text rendering. Nothing here imports torch."""
