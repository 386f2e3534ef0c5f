"""Assign the "texts" of a JSON request on standard input to topics with BERTopic or Turftopic.

Both need an older NumPy than the project, so this file runs with another interpreter. Without "embeddings" in the
request, BERTopic computes its default ones and keeps its outliers.
"""

import json
import sys
import time
from contextlib import redirect_stdout

import numpy as np


def main() -> None:
    """Print the "topics" of the texts and the "seconds" that they took after the imports, as JSON."""
    request = json.load(sys.stdin)
    texts = request["texts"]
    embeddings = np.array(request["embeddings"], np.float32) if "embeddings" in request else None
    with redirect_stdout(sys.stderr):
        if request["peer"] == "BERTopic":
            from bertopic import BERTopic

            start, model = time.perf_counter(), BERTopic()
            topics, _ = model.fit_transform(texts, embeddings)
            if embeddings is not None:
                topics = model.reduce_outliers(texts, topics, strategy="embeddings", embeddings=embeddings)
        else:
            from turftopic import SensTopic

            model = SensTopic(request["topic_count"], encoder=request["embedding_model"], random_state=0)
            start = time.perf_counter()
            topics = model.fit_transform(texts, embeddings=embeddings).argmax(1)
    json.dump({"seconds": time.perf_counter() - start, "topics": np.asarray(topics).tolist()}, sys.stdout)


if __name__ == "__main__":
    main()
