import numpy as np
import pytest
from onnx import TensorProto, helper

from graphs import make_model, node, onnxruntime_session, run
from ort_host.errors import InvalidArgument

STANDARD = ("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer")
DOMAINS = dict.fromkeys(STANDARD, "") | {"Tokenizer": "com.microsoft"}
ROWS = np.float32([[-3, 1], [0, 0], [0.25, 2], [-2, -1]])
TOKENIZER = {"mark": 0, "mincharnum": 1, "pad_value": "#"}
SVM = {
    "classlabels_ints": [7, 9],
    "coefficients": [1.0, -0.5],
    "rho": [0.1],
    "kernel_params": [0.5, 1.0, 2.0],
    "support_vectors": [1.0, 2.0, -1.0, 0.5],
    "vectors_per_class": [1, 1],
}
UNIGRAMS = {
    "mode": "TF",
    "min_gram_length": 1,
    "max_gram_length": 1,
    "max_skip_count": 0,
    "ngram_counts": [0],
    "ngram_indexes": [0, 1],
    "pool_int64s": [1, 2],
}


def text(*values):
    return np.array(values, object)


def build(op_type, inputs, attributes):
    feeds = {f"x{index}": x for index, x in enumerate(inputs if isinstance(inputs, list) else [inputs])}
    outputs = ["y", "z"] if op_type.endswith(("Classifier", "Split")) else ["y"]
    only = node(op_type, list(feeds), outputs, domain=DOMAINS.get(op_type, "ai.onnx.ml"), **attributes)
    return make_model([only], feeds, dynamic=True), feeds


def cast_map_model(element, **attributes):
    model, _ = build("CastMap", ROWS, attributes)
    values = helper.make_tensor_type_proto(element, [])
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.INT64, values))
    return model


def assert_matches_onnxruntime(model, feeds):
    for actual, expected in zip(run(model, feeds), onnxruntime_session(model).run(None, feeds), strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        *[("Normalizer", ROWS, {"norm": norm}) for norm in ("MAX", "L1", "L2")],
        ("Normalizer", np.int64([3, -4]), {"norm": "L2"}),
        ("Scaler", ROWS.astype(np.float64), {"offset": [1.0, 2.0], "scale": [3.0, 4.0]}),
        ("Scaler", np.int32([1, 2, 3]), {"offset": [1.0], "scale": [0.5]}),
        ("Imputer", np.int64([[0, 5], [5, 5]]), {"imputed_value_int64s": [2**60 + 1, 8], "replaced_value_int64": 5}),
        ("Imputer", ROWS, {"imputed_value_floats": [9.0]}),
        ("ArrayFeatureExtractor", [text("a", "b", "c"), np.int64([[2], [0]])], {}),
        ("FeatureVectorizer", [ROWS, ROWS], {"inputdimensions": [1, 3]}),
        ("OneHotEncoder", np.float32([[1.5, 3, -0.5]]), {"cats_int64s": [1, 0, 1]}),
        ("CategoryMapper", text("b", "?"), {"cats_strings": ["a", "b"], "cats_int64s": [4, 5]}),
        ("CategoryMapper", np.int64([4, 6]), {"cats_strings": ["a", "b"], "cats_int64s": [4, 5]}),
        ("LabelEncoder", np.int64([2**60, 2**60 + 1]), {"keys_int64s": [2**60 + 1], "values_floats": [3.0]}),
        ("LabelEncoder", np.array("a", object), {"keys_strings": ["a"], "values_strings": ["b"]}),
        ("LinearRegressor", ROWS[0], {"coefficients": [1.0, 2.0, 3.0, 4.0], "targets": 2, "post_transform": "SOFTMAX"}),
        *[
            (
                "LinearClassifier",
                ROWS,
                {"coefficients": [1.0, 2.0], "intercepts": [0.5], "classlabels_ints": [7, 9], "post_transform": name},
            )
            for name in ("NONE", "LOGISTIC")
        ],
        *[("SVMClassifier", ROWS, SVM | {"kernel_type": name}) for name in ("LINEAR", "POLY", "RBF", "SIGMOID")],
        ("SVMClassifier", ROWS, SVM | {"post_transform": "LOGISTIC"}),
        ("SVMRegressor", ROWS, {"coefficients": [1.0, 2.0], "rho": [0.5], "kernel_params": [0.0] * 3, "one_class": 1}),
        ("StringSplit", text("", " a  b ", "-a--"), {"delimiter": "-"}),
        ("RegexFullMatch", text("é", "e", "e\n", "7", "\u0667"), {"pattern": r"\w$|\p{Arabic}"}),
        ("RegexFullMatch", text("a1", "1a"), {"pattern": r"[[:alpha:]]\d"}),
        ("StringNormalizer", text("Éa", "The"), {"case_change_action": "UPPER", "stopwords": ["the"], "locale": "C"}),
        *[
            ("Tokenizer", text(["ab  é aab", ""], ["b", "a, b"]), TOKENIZER | options)
            for options in (
                {"tokenexp": "a|ab"},
                {"tokenexp": r"\b\w+", "mincharnum": 2, "mark": 1},
                {"tokenexp": "a*"},
                {"tokenexp": "z", "mark": 1},
                {"separators": [" ", "b"]},
                {"separators": ["a|ab"], "mincharnum": 2},
                {"separators": [""], "mark": 1},
            )
        ],
        ("Tokenizer", text(), TOKENIZER | {"separators": [" "]}),
    ],
)
def test_operators_match_onnxruntime(op_type, inputs, attributes):
    assert_matches_onnxruntime(*build(op_type, inputs, attributes))


@pytest.mark.parametrize("seed", range(30))
def test_ngrams_are_counted_as_in_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    grams = [np.unique(rng.integers(4, size=(4 * length, length)), axis=0) for length in (1, 2, 3)]
    pool, count = np.concatenate([found.ravel() for found in grams]), sum(map(len, grams))
    shortest, longest = sorted(rng.integers(1, 4, 2).tolist())
    x = rng.integers(5, size=(3, rng.integers(1, 12)))
    attributes = {
        "mode": ["TF", "IDF", "TFIDF"][seed % 3],
        "min_gram_length": shortest,
        "max_gram_length": longest,
        "max_skip_count": int(rng.integers(4)),
        "ngram_counts": [0, grams[0].size, grams[0].size + grams[1].size],
        "ngram_indexes": rng.permutation(count).tolist(),
        "weights": rng.random(count).tolist(),
    }
    if seed % 2:
        x, attributes["pool_strings"] = x[0].astype(str).astype(object), pool.astype(str).tolist()
    else:
        attributes["pool_int64s"] = pool.tolist()
    assert_matches_onnxruntime(*build("TfIdfVectorizer", x, attributes))


@pytest.mark.parametrize("cast_to", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
@pytest.mark.parametrize("map_form", ["DENSE", "SPARSE"])
def test_maps_are_cast_as_in_onnxruntime(map_form, cast_to):
    model = cast_map_model(TensorProto.FLOAT, cast_to=cast_to, map_form=map_form, max_map=5)
    assert_matches_onnxruntime(model, {"x0": {3: -2.5, 0: 1.0, 9: 4.0}})


@pytest.mark.parametrize(
    ("cast_to", "expected"), [("TO_FLOAT", [3.5, -7]), ("TO_INT64", [3, -7]), ("TO_STRING", ["3.5", "-7"])]
)
def test_maps_of_strings_are_parsed(cast_to, expected):
    [y] = run(cast_map_model(TensorProto.STRING, cast_to=cast_to), {"x0": {2: "-7", 1: "3.5"}})
    assert y.tolist() == [expected]


@pytest.mark.parametrize("x", [text("b", "?"), np.int64([1, 2, -1])])
def test_the_first_label_encoder_works_both_ways(x):
    model, feeds = build("LabelEncoder", x, {"classes_strings": ["a", "b"]})
    next(imported for imported in model.opset_import if imported.domain).version = 1
    assert_matches_onnxruntime(model, feeds)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "expected"),
    [
        ("StringNormalizer", text("Éß", "ÉTÉ"), {"case_change_action": "UPPER", "stopwords": ["été"]}, ["Éß"]),
        ("StringNormalizer", text("İΣ"), {"case_change_action": "LOWER", "locale": "xx_XX"}, ["i\u03c3"]),
        ("StringSplit", text(" a\tb  c "), {"maxsplit": 1}, [["a", "b  c"]]),
        ("StringConcat", [np.array("a", object), np.array("b\0", object)], {}, "ab\0"),
        ("LabelEncoder", np.int64([1]), {"keys_int64s": [1, 1], "values_int64s": [2, 3]}, [3]),
        ("LinearRegressor", np.float32([[0]]), {"coefficients": [1.0], "post_transform": "LOGISTIC"}, [[0.5]]),
        ("TfIdfVectorizer", np.zeros((1, 0), np.int64), UNIGRAMS, [[0, 0]]),
        ("LabelEncoder", np.float32([np.nan, 2]), {"keys_floats": [1.0, np.nan], "values_int64s": [5, 6]}, [6, -1]),
        ("Binarizer", np.int32([1, 2]), {"threshold": 1.5}, [0, 1]),
    ],
)
def test_operators_follow_the_specification(op_type, inputs, attributes, expected):
    assert run(*build(op_type, inputs, attributes))[0].tolist() == expected


def test_a_missing_feature_gives_no_probability():
    attributes = SVM | {"prob_a": [-1.0], "prob_b": [0.0]}
    _, scores = run(*build("SVMClassifier", np.float32([[np.nan, 1], [1, 1]]), attributes))
    assert np.isnan(scores).tolist() == [[True, True], [False, False]]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("ArrayFeatureExtractor", [ROWS, np.int64([-1])], {}, "index -1 is out of range for 2 features"),
        ("Normalizer", ROWS, {"norm": "L3"}, "norm is 'L3'"),
        ("Scaler", ROWS, {"offset": [1.0] * 3, "scale": [1.0] * 3}, "offset has 3 entries"),
        ("Imputer", ROWS, {}, "give either"),
        ("OneHotEncoder", text("c"), {"cats_strings": ["a"], "zeros": 0}, "'c' is not one of the categories"),
        ("OneHotEncoder", text("c"), {"cats_int64s": [1]}, "the input holds strings"),
        ("LabelEncoder", text("a"), {"keys_strings": ["a"], "values_int64s": [1, 2]}, "1 keys, but 2 values"),
        ("LinearRegressor", ROWS, {"coefficients": [1.0]}, "the input has 2 features, but the model takes 1"),
        ("LinearRegressor", ROWS, {"coefficients": [1.0] * 3, "targets": 2}, "coefficients has 3 entries"),
        ("LinearClassifier", ROWS, {"coefficients": [1.0] * 4}, "needs class labels"),
        ("SVMClassifier", ROWS, SVM | {"kernel_type": "CUBIC"}, "kernel_type is 'CUBIC'"),
        ("SVMClassifier", ROWS, SVM | {"prob_a": [1.0]}, "prob_b has 0 entries, but needs 1"),
        ("ZipMap", ROWS, {"classlabels_int64s": [1]}, "2 columns, but there are 1 class labels"),
        ("RegexFullMatch", text("a"), {"pattern": "(?=a)"}, "not a valid RE2 expression"),
        ("StringNormalizer", text(["a"], ["b"]), {}, r"must have shape \[C\] or \[1, C\]"),
        ("Tokenizer", text("a"), TOKENIZER, "give either separators or tokenexp"),
        ("TfIdfVectorizer", np.int64([1]), UNIGRAMS | {"ngram_indexes": [0]}, "each of 2 n-grams"),
        ("TfIdfVectorizer", np.int64([1]), UNIGRAMS | {"ngram_counts": [0, 1]}, "leaves 1 tokens"),
    ],
)
def test_bad_attributes_and_inputs_are_refused_with_their_cause(op_type, inputs, attributes, message):
    with pytest.raises(InvalidArgument, match=f"{op_type}.*{message}"):
        run(*build(op_type, inputs, attributes))


@pytest.mark.parametrize("count", [0, 1, 7, 500])
def test_each_row_gets_its_own_map_however_many_there_are(count):
    scores = np.arange(3 * count, dtype=np.float32).reshape(3, count).T
    [maps] = run(*build("ZipMap", scores, {"classlabels_strings": ["c", "a", "b"]}))
    assert [[*found.items()] for found in maps] == [[*zip("cab", row, strict=True)] for row in scores.tolist()]
