"""The experiments behind docs/results.md and docs/performance.md.

Run a script from the repository root, for example `python -m benchmarks.lda_comparison --help`.
"""
