"""Real applications give onnxruntime's results under `ort-host exec`, without loading it."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import models
from benchmarks.workloads import PIPER, PIPER_VOICE
from graphs import JIT, relative_error

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")]

DRIVERS = Path(__file__).with_name("drivers.py")
TOKENIZER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


@pytest.fixture
def compare(tmp_path):
    def drive(launcher, name, arguments):
        command = [sys.executable, *launcher, DRIVERS, name, "results", *arguments]
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return *pickle.loads((tmp_path / "results").read_bytes()), done.stderr

    def compare(name, *arguments, tolerance=1e-4):
        expected, real_was_loaded, _, _ = drive([], name, arguments)
        assert real_was_loaded
        actual, real_was_loaded, providers, warnings = drive(["-m", "ort_host", "exec"], name, arguments)
        assert (real_was_loaded, warnings) == (False, "")
        assert JIT in providers
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            if isinstance(value, np.ndarray):
                assert (actual[key].shape, actual[key].dtype) == (value.shape, value.dtype), key
                assert relative_error(actual[key], value) < tolerance, key
            else:
                assert actual[key] == value, key
        return actual

    return compare


def test_magika_names_the_same_file_types(compare):
    assert compare("file_types")["labels"] == ["python", "json", "c", "sql"]


def test_rapidocr_reads_the_same_text_in_the_same_places(compare):
    assert "".join(compare("printed_text")["texts"]).replace(" ", "") == "Platform7Departs09:45Mindtheclosingdoors"


def test_fastembed_gives_the_same_vectors(compare, monkeypatch):
    def install(target):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target]
        subprocess.run([*pip, "tokenizers>=0.20,<1"], check=True)

    monkeypatch.setenv("PYTHONPATH", str(models.cached("tokenizers-for-fastembed", install)))
    folder = [models.from_hub(models.MINILM, file) for file in ("onnx/model.onnx", *TOKENIZER_FILES)][-1].parent
    ferry, boat, loaf = compare("embeddings", folder)["vectors"]
    assert ferry @ boat > ferry @ loaf + 0.2


def test_piper_makes_the_same_sound(compare):
    models.from_hub(PIPER, f"{PIPER_VOICE}.json")
    audio = compare("speech", models.from_hub(PIPER, PIPER_VOICE), tolerance=1e-3)["audio"]
    assert audio.size > 22050 and audio.std() > 0.01


def test_silero_hears_the_same_voice_at_both_rates(compare):
    assert np.ptp(compare("voice_activity")["chances"]) > 0.1


def test_skl2onnx_pipelines_predict_the_same(compare, tmp_path):
    from skl2onnx import to_onnx
    from sklearn.feature_extraction.text import TfidfVectorizer

    cases = list(_pipelines())
    for name, estimator, data, labels in cases:
        # onnxruntime's default locale is missing on many machines.
        model = to_onnx(estimator.fit(data, labels), data[:1], options={TfidfVectorizer: {"locale": "C"}})
        feed = {column: data[[column]].to_numpy() for column in data} if hasattr(data, "columns") else {"X": data}
        (tmp_path / f"{name}.onnx").write_bytes(model.SerializeToString())
        (tmp_path / f"{name}.feed").write_bytes(pickle.dumps(feed))
    assert {key.split()[0] for key in compare("pipelines", tmp_path)} == {name for name, *_ in cases}


def _pipelines():
    import pandas as pd
    from sklearn import compose, datasets, ensemble, impute, linear_model, preprocessing, svm
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline

    rows, kinds = datasets.load_wine(return_X_y=True)
    rows, trees = np.float32(rows), {"n_estimators": 12, "max_depth": 3, "random_state": 1}
    yield "forest", ensemble.RandomForestClassifier(**trees), rows, np.array(["dry", "red", "sweet"])[kinds]
    yield "binary-forest", ensemble.RandomForestClassifier(**trees), rows, kinds // 2
    yield "boosting", ensemble.GradientBoostingClassifier(**trees), rows, kinds
    yield "binary-boosting", ensemble.GradientBoostingClassifier(**trees), rows, kinds // 2
    yield "regression", ensemble.GradientBoostingRegressor(**trees), rows[:, 1:], rows[:, 0]
    yield "svm", make_pipeline(preprocessing.StandardScaler(), svm.SVR()), rows[:, 1:], rows[:, 0]

    acid = np.where(rows[:, 1] > 4, np.nan, rows[:, 1])
    table = pd.DataFrame({"acid": acid, "hue": rows[:, 10], "cask": np.where(rows[:, 0] > 13, "oak", "steel")})
    numbers = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    columns = compose.make_column_transformer((numbers, ["acid", "hue"]), (preprocessing.OneHotEncoder(), ["cask"]))
    yield "table", make_pipeline(columns, linear_model.LogisticRegression()), table.astype({"cask": object}), kinds

    notes = np.array(["Crisp and fresh", "Corked and flat", "Fresh fruit with a long finish", "Flat sour fruit"])
    words = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), linear_model.LogisticRegression())
    yield "text", words, notes, [1, 0, 1, 0]
