"""Compute gensim's c_npmi for the "topics" and "texts" of a JSON request on standard input.

gensim has no build for the project's Python, so `speed_metrics` runs this file with another interpreter.
"""

import json
import sys
import time

from gensim.corpora import Dictionary
from gensim.models import CoherenceModel


def main() -> None:
    """Print the "scores" of the topics and the "seconds" that they took, as JSON."""
    request = json.load(sys.stdin)
    texts = [text.split() for text in request["texts"]]
    dictionary = Dictionary(texts)
    start = time.perf_counter()
    model = CoherenceModel(
        topics=request["topics"],
        texts=texts,
        dictionary=dictionary,
        coherence="c_npmi",
        topn=10,
        processes=request["process_count"],
    )
    scores = model.get_coherence_per_topic()
    json.dump({"seconds": time.perf_counter() - start, "scores": scores}, sys.stdout)


if __name__ == "__main__":
    main()
