"""Tabular models, trained on generated data and converted as their libraries' users would."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

ROWS, TRAINING_ROWS, FEATURES = 10_000, 5_000, 30
_OPSETS = {"": 17, "ai.onnx.ml": 3}
_CITIES = [f"city {number}" for number in range(40)]


class Pipeline(NamedTuple):
    estimator: Any
    data: Any  # as the estimator takes it
    content: bytes  # of the ONNX file
    feeds: dict[str, Any]


PIPELINES: dict[str, Callable[[], Pipeline]] = {}


def _pipeline(name: str) -> Callable[[Callable[[], Pipeline]], None]:
    def register(make: Callable[[], Pipeline]) -> None:
        def quietly() -> Pipeline:
            with warnings.catch_warnings(action="ignore"):
                return make()

        PIPELINES[name] = quietly

    return register


@functools.cache
def _data(classes: int, missing: float = 0.0) -> tuple[Any, Any, Any]:
    """Rows to train on, their targets (numbers if there are no classes), and rows to predict."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(TRAINING_ROWS + ROWS, FEATURES)).astype(np.float32)
    hidden = np.tanh(x @ rng.normal(size=(FEATURES, 16)) / 4)
    y = hidden @ rng.normal(size=(16, max(1, classes))) + rng.normal(size=(len(x), 1)) / 4
    x[rng.random(x.shape) < missing] = np.nan
    return x[:TRAINING_ROWS], (y.argmax(1) if classes else y[:, 0])[:TRAINING_ROWS], x[-ROWS:]


def _from_sklearn(estimator: Any, x: Any, y: Any, rows: Any, **options: Any) -> Pipeline:
    from skl2onnx import to_onnx

    model = to_onnx(estimator.fit(x, y), x[:1], target_opset=_OPSETS, options=options or None)
    feeds = {"X": rows} if isinstance(rows, np.ndarray) else _columns(rows)
    return Pipeline(estimator, rows, model.SerializeToString(), feeds)


def _columns(frame: Any) -> dict[str, Any]:
    return {name: np.ascontiguousarray(frame[[name]].to_numpy()) for name in frame}


def _from_booster(estimator: Any, rows: Any, **options: Any) -> Pipeline:
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    library = type(estimator).__module__.partition(".")[0]
    types = [("X", FloatTensorType([None, rows.shape[1]]))]
    model = getattr(onnxmltools, f"convert_{library}")(estimator, initial_types=types, **options)
    return Pipeline(estimator, rows, model.SerializeToString(), {"X": rows})


def _xgboost(kind: str, classes: int, **settings: Any) -> Pipeline:
    import xgboost

    x, y, rows = _data(classes, missing=0.05)
    return _from_booster(getattr(xgboost, kind)(n_jobs=1, **settings).fit(x, y), rows)


def _lightgbm(kind: str, classes: int, categories: int = 0, **settings: Any) -> Pipeline:
    import lightgbm

    x, y, rows = (array.copy() for array in _data(classes, missing=0.05))
    for array in (x, rows):
        array[:, :categories] = np.nan_to_num(array[:, :categories] * 4).round() % 12
    estimator = getattr(lightgbm, kind)(n_jobs=1, verbose=-1, **settings)
    estimator.fit(x, y, categorical_feature=list(range(categories)) or "auto")
    return _from_booster(estimator, rows, zipmap=False)


def _sklearn(path: str, classes: int, rows: int = TRAINING_ROWS, **settings: Any) -> Pipeline:
    """One estimator, whose probabilities are a tensor."""
    import importlib

    from sklearn.base import is_classifier

    module, _, name = path.partition(".")
    estimator = getattr(importlib.import_module(f"sklearn.{module}"), name)(**settings)
    x, y, unseen = _data(classes)
    options = {"zipmap": False} if is_classifier(estimator) else {}
    return _from_sklearn(estimator, x[:rows], y[:rows], unseen, **options)


_FOREST = {"n_estimators": 100, "random_state": 0}
FORESTS = {
    "XGBoost, 200 of depth 6": (_xgboost, "XGBClassifier", 2, {"n_estimators": 200}),
    "XGBoost regressor, 500 of depth 6": (
        *(_xgboost, "XGBRegressor", 0),
        {"n_estimators": 500, "learning_rate": 0.1},
    ),
    "LightGBM, 200 of 31 leaves": (_lightgbm, "LGBMRegressor", 0, {"n_estimators": 200}),
    "LightGBM, 5 classes x 40": (_lightgbm, "LGBMClassifier", 5, {"n_estimators": 40}),
    "LightGBM, 100 with categories": (_lightgbm, "LGBMClassifier", 2, {"categories": 6}),
    "Gradient boosting, 100 of depth 3": (
        *(_sklearn, "ensemble.GradientBoostingClassifier", 2),
        _FOREST | {"max_features": 6},
    ),
    "Random forest, 100 of depth 8": (
        *(_sklearn, "ensemble.RandomForestClassifier", 3),
        _FOREST | {"max_depth": 8},
    ),
    "Random forest, 100 unpruned": (_sklearn, "ensemble.RandomForestClassifier", 2, _FOREST),
}
_OTHERS = {
    "Decision tree": (_sklearn, "tree.DecisionTreeRegressor", 0, {"random_state": 0}),
    "Ridge": (_sklearn, "linear_model.Ridge", 0, {}),
    "SVC with probabilities": (_sklearn, "svm.SVC", 3, {"rows": 600, "probability": True}),
    "SVR, polynomial": (_sklearn, "svm.SVR", 0, {"rows": 600, "kernel": "poly"}),
    "Naive Bayes": (_sklearn, "naive_bayes.GaussianNB", 3, {}),
    "Perceptron, two layers": (_sklearn, "neural_network.MLPClassifier", 3, {"max_iter": 10}),
}
for _name, (_make, _kind, _classes, _settings) in (FORESTS | _OTHERS).items():
    _pipeline(_name)(functools.partial(_make, _kind, _classes, **_settings))


@_pipeline("Scaler, logistic, ZipMap")
def _logistic() -> Pipeline:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return _from_sklearn(make_pipeline(StandardScaler(), LogisticRegression()), *_data(3))


@_pipeline("Imputer, normalizer, string labels")
def _string_labels() -> Pipeline:
    from sklearn.feature_selection import SelectKBest
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import Normalizer

    x, y, rows = _data(4, missing=0.1)
    steps = SimpleImputer(), SelectKBest(k=12), Normalizer(), LogisticRegression()
    return _from_sklearn(make_pipeline(*steps), x, np.array(["n", "e", "s", "w"])[y], rows)


@_pipeline("Columns of strings and numbers")
def _mixed_columns() -> Pipeline:
    import pandas as pd
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

    def frame(x: Any, cities: list[str]) -> Any:
        codes = (np.nan_to_num(x[:, 3:6]) * 8).astype(np.int64)
        return pd.DataFrame(x[:, :3], columns=["age", "fare", "weight"]).assign(
            city=np.array(cities, object)[codes[:, 0] % len(cities)],
            size=np.array(["small", "medium", "large"], object)[codes[:, 1] % 3],
            deck=codes[:, 2] % 5,
        )

    x, y, rows = _data(2, missing=0.1)
    columns = make_column_transformer(
        (SimpleImputer(), ["age", "fare", "weight"]),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["city"]),
        (OrdinalEncoder(), ["size"]),
        (OneHotEncoder(sparse_output=False), ["deck"]),
    )
    estimator = make_pipeline(columns, RandomForestClassifier(30, max_depth=6, random_state=0))
    labels = np.array(["stays", "leaves"])[y]
    return _from_sklearn(estimator, frame(x, _CITIES), labels, frame(rows, [*_CITIES, "unseen"]))


@_pipeline("DictVectorizer, ridge")
def _dicts() -> Pipeline:
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
    from sklearn.feature_extraction import DictVectorizer
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    x, y, _ = _data(0)
    rows = [{f"f{n}": v for n, v in enumerate(row) if v > 0.5} for row in x[:500].tolist()]
    estimator = make_pipeline(DictVectorizer(sparse=False), Ridge()).fit(rows, y[:500])
    types = [("X", DictionaryType(StringTensorType([1]), FloatTensorType([1])))]
    model = convert_sklearn(estimator, initial_types=types, target_opset=_OPSETS)
    return Pipeline(estimator, rows[:1], model.SerializeToString(), {"X": rows[0]})


def first_rows(feeds: dict[str, Any], count: int) -> dict[str, Any]:
    return {name: x[:count] if isinstance(x, np.ndarray) else x for name, x in feeds.items()}
