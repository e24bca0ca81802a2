"""Repeatable inputs that resemble real ones. Each function takes the batch size last."""

import json
import textwrap
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from tokenizers import Tokenizer

from benchmarks.models import MINILM, from_hub

Feeds = dict[str, NDArray[Any]]

PASSAGE = (
    "The ferry left the harbour at seven, an hour before the fog lifted. Most of the passengers were farmers on "
    "their way to the autumn market, and their crates of apples, cheese and wool filled the lower deck. A teacher "
    "sat by the window and marked a pile of essays about volcanoes. When the engine slowed near the lighthouse, "
    "everyone looked up, because a family of seals often rests on the rocks there. The captain, who had made the "
    "crossing for thirty years, said that the new bridge would open in spring and that he meant to retire to a "
    "cottage in the hills. Nobody believed him. By noon the market square was crowded, prices had fallen twice, "
    "and a brass band was playing under the clock tower while children chased pigeons around the fountain. "
)


def passage_tokens(repository: str, count: int) -> NDArray[np.int64]:
    return np.resize(np.array(_tokenized_passage(repository), np.int64), count)


def sentences(length: int, batch: int) -> Feeds:
    """BERT's inputs. The first row is full, and the others are padded from a random length."""
    first_token, last_token = 101, 102
    ids = passage_tokens(MINILM, batch * length).reshape(batch, length)
    ends = np.random.default_rng(0).integers(length // 2, length + 1, batch)
    ends[0] = length
    ids[:, 0] = first_token
    ids[np.arange(batch), ends - 1] = last_token
    mask = (np.arange(length) < ends[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def prompts(repository: str, length: int, batch: int) -> Feeds:
    ids = passage_tokens(repository, batch * length).reshape(batch, length)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def pictures(batch: int) -> Feeds:
    """Overlapping coloured shapes, which have a photograph's flat areas and edges."""
    random = np.random.default_rng(0)
    images = [Image.new("RGB", (224, 224), "skyblue") for _ in range(batch)]
    for image in images:
        for x, y, radius, *colour in random.integers(0, 256, (40, 6)).tolist():
            ImageDraw.Draw(image).circle((x, y), radius // 6 + 2, fill=tuple(colour))
    return {"pixel_values": _planes([image.filter(ImageFilter.SMOOTH) for image in images])}


def pages(side: int, batch: int) -> Feeds:
    text = textwrap.fill(PASSAGE * 2, side // 11)
    return {"x": _planes([_printed(text, side, side, font_size=20, margin=24 + row) for row in range(batch)])}


def text_lines(width: int, batch: int) -> Feeds:
    lines = textwrap.wrap(PASSAGE * batch, max(width // 16, 4))[:batch]
    return {"x": _planes([_printed(line, width, 48, font_size=30, margin=5) for line in lines])}


def reversible_lines(batch: int) -> Feeds:
    """Letters that read the same upside down. On other text an angle classifier is so sure that errors vanish."""
    lines = np.random.default_rng(0).choice(list("HINOSXZ"), (batch, 9))
    return {"x": _planes([_printed("".join(line), 192, 48, font_size=30, margin=5) for line in lines])}


def file_bytes(batch: int) -> Feeds:
    content = np.frombuffer(textwrap.fill(PASSAGE, 80).encode(), np.uint8)
    return {"bytes": np.resize(content, (batch, 2048)).astype(np.int32)}


def voice_chunks(batch: int) -> Feeds:
    """A vowel's harmonics over a little noise."""
    random = np.random.default_rng(0)
    phase = 2 * np.pi * random.uniform(100, 220, (batch, 1)) * np.arange(576) / 16000
    wave = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 12))
    return {
        "input": (0.2 * wave + random.normal(0, 0.01, (batch, 576))).astype(np.float32),
        "state": random.normal(0, 0.1, (2, batch, 128)).astype(np.float32),
        "sr": np.array(16000, np.int64),
    }


def phonemes(voice_config: Path, length: int, batch: int) -> Feeds:
    """The passage's letters read as phonemes. Scales without noise make the speech repeat."""
    table = json.loads(voice_config.read_text("utf-8"))["phoneme_id_map"]
    letters = "".join(f"{letter}_" for letter in PASSAGE.lower())
    ids = [table[symbol][0] for symbol in f"^_{letters[: length - 3]}$"]
    return {
        "input": np.array([ids] * batch, np.int64),
        "input_lengths": np.full(batch, length, np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def spectrograms(batch: int) -> Feeds:
    """Thirty seconds of log-mel frames that fade towards the high bands."""
    noise = np.random.default_rng(0).normal(0, 0.2, (batch, 80, 3000))
    syllables = 0.3 * np.sin(np.arange(3000) / 4)
    return {"input_features": (noise + syllables + np.linspace(0.5, -0.5, 80)[:, None]).astype(np.float32)}


def table_rows(batch: int) -> Feeds:
    return {"X": np.random.default_rng(0).standard_normal((batch, 30), np.float32)}


def embedded_words(length: int, batch: int) -> Feeds:
    return {"x": np.random.default_rng(0).standard_normal((length, batch, 128), np.float32)}


@cache
def _tokenized_passage(repository: str) -> list[int]:
    tokenizer = Tokenizer.from_file(from_hub(repository, "tokenizer.json")).compile()
    return tokenizer.encode(PASSAGE, add_special_tokens=False, padding=None, truncation=None).ids


def _printed(text: str, width: int, height: int, *, font_size: int, margin: int) -> Image.Image:
    image = Image.new("RGB", (width, height), "white")
    font = ImageFont.load_default(font_size)
    ImageDraw.Draw(image).multiline_text((margin, margin), text, fill="black", font=font, spacing=12)
    return image


def _planes(images: list[Image.Image]) -> NDArray[np.float32]:
    """NCHW, from -1 to 1."""
    return np.ascontiguousarray(np.array(images).transpose(0, 3, 1, 2) / 127.5 - 1, np.float32)
