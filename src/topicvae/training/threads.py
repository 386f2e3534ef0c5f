"""Processing of consecutive chunks on several threads, with results in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice

import torch

MAX_WORKER_COUNT = 4  # with more, they would mostly wait for the interpreter lock
_thread_count_lock = threading.Lock()


def map_in_threads[Chunk, Result](function: Callable[[Chunk], Result], chunks: Iterable[Chunk]) -> Iterator[Result]:
    """Yield `function(chunk)` for each of `chunks`, dividing torch's CPU threads among several workers.

    Splitting each operator among the threads would leave all but one idle during tokenization and small operators.
    At most one chunk more than there are workers is in memory. A single chunk is processed on the calling thread.
    """
    with _thread_count_lock:
        thread_count = torch.get_num_threads()
    worker_count, chunks = min(thread_count, MAX_WORKER_COUNT), iter(chunks)
    first_chunks = list(islice(chunks, min(worker_count, 2)))
    if len(first_chunks) < 2:
        yield from map(function, chain(first_chunks, chunks))
        return
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(
        worker_count, initializer=_set_own_thread_count, initargs=(thread_count // worker_count,)
    ) as executor:
        for chunk in chain(first_chunks, chunks):
            pending.append(executor.submit(function, chunk))
            if len(pending) > worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _set_own_thread_count(thread_count: int) -> None:
    """Set torch's thread count for the calling thread, and keep the default that new threads inherit."""
    with _thread_count_lock:
        default_count = torch.get_num_threads()
        torch.set_num_threads(thread_count)
        restoring_thread = threading.Thread(target=torch.set_num_threads, args=(default_count,))
        restoring_thread.start()
        restoring_thread.join()
