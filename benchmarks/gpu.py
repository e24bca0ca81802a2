"""Races the torch provider against eager PyTorch on a GPU: `python -m benchmarks.gpu [DEVICE [NETWORK...]]`.

It needs transformers and onnxscript. The networks are seeded, so it downloads nothing.
"""

import multiprocessing
import statistics
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import ort_host
from benchmarks.agreement import compare
from benchmarks.export_scripts.fixed_shapes import settled
from benchmarks.models import cached
from benchmarks.report import Report
from ort_host.cli.measuring.racing import median_ratio, repeat_for

BATCHES = (1, 64)
PRECISIONS = ("float32", "float16")
ROUNDS, TURN_SECONDS, WARM_UPS = 7, 0.05, 4


class Network(NamedTuple):
    architecture: str
    sizes: Mapping[str, int]
    make_input: Callable[[int], torch.Tensor]


def _tokens(batch: int) -> torch.Tensor:
    return torch.randint(30000, (batch, 128))


def _pictures(batch: int) -> torch.Tensor:
    return torch.randn(batch, 3, 224, 224)


_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
NETWORKS = {
    "minilm": Network("bert", _MINILM, _tokens),
    "distilgpt2": Network("gpt2", {"n_layer": 6, "use_cache": False}, _tokens),
    "resnet50": Network("resnet", {}, _pictures),
    "swin": Network("swin", {}, _pictures),
    "vit-base": Network("vit", {}, _pictures),
}


class Encoder(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        architecture, sizes, make_input = NETWORKS[name]
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(architecture, **sizes))
        self.model = settled(model, make_input(4))
        self.eval()

    def forward(self, x: torch.Tensor) -> Any:
        return self.model(x).last_hidden_state


def _in_precision(x: torch.Tensor, precision: str) -> torch.Tensor:
    return x.to(getattr(torch, precision)) if x.is_floating_point() else x


@torch.no_grad()
def exported(name: str, precision: str) -> Path:
    def export(target: Path) -> None:
        torch.set_num_threads(1)
        module = Encoder(name).to(getattr(torch, precision))
        example = _in_precision(NETWORKS[name].make_input(2), precision)
        program = torch.onnx.export(module, (example,), dynamic_shapes=({0: "batch"},), verbose=False)
        assert program
        program.save(target, external_data=False)

    return cached(f"{name}-seeded-{precision}.onnx", export)


def _infer(session: ort_host.InferenceSession, x: torch.Tensor) -> Any:
    return session.run(None, {"x": x.numpy()})


@torch.no_grad()
def race(report: Report, name: str, device: str) -> None:
    """Both sides take an array and give one back, so the copies are timed too."""
    module = Encoder(name).to(device)

    def eager(x: torch.Tensor) -> list[Any]:
        return [module(x.to(device)).cpu().numpy()]

    inputs = {batch: NETWORKS[name].make_input(batch) for batch in BATCHES}
    originals = {batch: eager(x) for batch, x in inputs.items()}
    for precision in PRECISIONS:
        module.to(getattr(torch, precision))
        session = ort_host.InferenceSession(
            exported(name, precision), providers=[("TorchExecutionProvider", {"device": device})]
        )
        own, cells = partial(_infer, session), []
        for batch, given in inputs.items():
            x = _in_precision(given, precision)
            original = None if precision == "float32" else originals[batch]
            agreement = compare([own(x) for _ in range(WARM_UPS)], eager(x), original)
            report.check_agreement(f"{name} in {precision} at a batch of {batch}", "ort-host", agreement)
            turns = ([repeat_for(x, side, TURN_SECONDS)[0] for side in (eager, own)] for _ in range(ROUNDS))
            theirs, ours = zip(*turns, strict=True)
            cells += [f"{statistics.median(theirs) * 1e3:.2f}", f"{median_ratio(theirs, ours):.2f}"]
        report.rows.append([name, precision, *cells])


def main(device: str = "cuda", *chosen: str) -> None:
    names = chosen or NETWORKS
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for export in [pool.submit(exported, name, precision) for name in names for precision in PRECISIONS]:
            export.result()
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]
    columns = [f"Batch {batch}: {unit}" for batch in BATCHES for unit in ("PyTorch ms", "speed")]
    report = Report(f"Speed as a multiple of eager PyTorch {torch.__version__}'s", ["Network", "Type", *columns])
    for name in names:
        race(report, name, device)
    print(report.markdown())
    sys.exit(report.failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
