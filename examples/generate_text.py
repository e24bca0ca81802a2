"""Continues a text with a small language model, one token a call, using a key-value cache.

Run it from the project's folder as `python -m examples.generate_text`. Without --model, the first run exports the
model to ONNX as the benchmark does, which installs PyTorch into a cache folder and takes some minutes.
"""

import argparse
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ort_host

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(session: Any, prompt: Sequence[int]) -> Iterator[int]:
    """Yields the likeliest next token, without end. `session` may be ort-host's or onnxruntime's."""
    shapes = {argument.name: argument.shape for argument in session.get_inputs()}
    cache = {
        name: np.zeros((1, shape[1], 0, shape[3]), np.float32)
        for name, shape in shapes.items()
        if name.startswith("past_key_values")
    }
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
    tokens, length = list(prompt), len(prompt)
    while True:
        feeds = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.arange(length - len(tokens), length, dtype=np.int64)[None],
            **cache,
        }
        logits, *present = session.run(outputs, {name: feeds[name] for name in shapes})
        cache = dict(zip(cache, present, strict=True))
        tokens, length = [int(logits[0, -1].argmax())], length + 1
        yield tokens[0]


def exported(repository: str) -> Path:
    from benchmarks.workloads import LanguageModel

    return LanguageModel(repository).model()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="The three primary colours are")
    parser.add_argument("--tokens", type=int, default=40, help="how many tokens to add")
    parser.add_argument("--repository", default=REPOSITORY, help="where the model and its tokenizer are on the hub")
    parser.add_argument("--model", help="an ONNX file of that model, with a key-value cache, so that none is exported")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(arguments.repository, "tokenizer.json")).compile()
    prompt = tokenizer.encode(arguments.text).ids
    if not prompt:
        parser.error("the text is empty")
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    session = ort_host.InferenceSession(arguments.model or exported(arguments.repository))

    tokens, moments = [], [time.perf_counter()]
    for token in itertools.islice(generate(session, prompt), arguments.tokens):
        tokens.append(token)
        moments.append(time.perf_counter())
    print(tokenizer.decode(prompt + tokens))
    print(f"\n{len(tokens)} tokens in {moments[-1] - moments[0]:.1f} s, compilation included")
    print(f"The median token took {np.median(np.diff(moments)) * 1000:.0f} ms")


if __name__ == "__main__":
    main()
