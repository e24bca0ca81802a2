"""Ranks sentences by how close their meaning is to a query, and shows which provider ran what."""

import argparse
import time
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer

import ort_host

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I make my program run faster?"
SENTENCES = [
    "The cat is asleep on the sofa.",
    "Profile the code and optimise its slowest loop.",
    "She ran the marathon in under three hours.",
    "A compiler can speed up numerical software.",
    "Knead the dough and let it rise overnight.",
]


def tokenize(texts: list[str]) -> dict[str, NDArray[np.int64]]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    encodings = tokenizer.encode_batch(texts, padding=Padding())
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings], np.int64),
    }


def embed(session: ort_host.InferenceSession, feeds: dict[str, NDArray[np.int64]]) -> Any:
    """One unit vector a sentence: the direction of the mean of its tokens' vectors."""
    (tokens,) = session.run(None, feeds)
    sums = (tokens * feeds["attention_mask"][:, :, None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def print_assignment(session: ort_host.InferenceSession) -> None:
    operators: dict[str, Counter[str]] = defaultdict(Counter)
    for subgraph in session.get_provider_graph_assignment_info():
        operators[subgraph.ep_name].update(node.op_type for node in subgraph.get_nodes())
    for provider, counts in operators.items():
        commonest = ", ".join(f"{count} {op_type}" for op_type, count in counts.most_common(5))
        print(f"{provider} ran {counts.total()} nodes: {commonest}{', ...' if len(counts) > 5 else ''}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    arguments = parser.parse_args()
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    feeds = tokenize([arguments.query, *arguments.sentences])

    start = time.perf_counter()
    session = ort_host.InferenceSession(model)
    embed(session, feeds)
    first_result = time.perf_counter()
    query, *vectors = embed(session, feeds)
    second_result = time.perf_counter()

    print(f"Closest to {arguments.query!r}:")
    for score, sentence in sorted(zip(np.dot(vectors, query), arguments.sentences, strict=True), reverse=True):
        print(f"  {score:5.2f}  {sentence}")
    print()
    print_assignment(session)
    print(f"Loading and the first run took {first_result - start:.2f} s.")
    print(f"The next run took {(second_result - first_result) * 1000:.1f} ms.")


if __name__ == "__main__":
    main()
