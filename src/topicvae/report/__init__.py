"""Exploration of a fitted topic model: data frames, plots and an interactive HTML report."""
