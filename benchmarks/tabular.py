"""Forests and tabular pipelines, beside onnxruntime and the libraries that trained them.

python -m benchmarks.tabular [--match TEXT] [--threads 1] [--out benchmarks/results/tabular.md]

For lleaves, add `--lleaves FOLDER` after
pip install --no-deps --target FOLDER lleaves llvmlite==0.43.0
"""

import argparse
import functools
import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from benchmarks import contestants, harness
from benchmarks.pipelines import FORESTS, PIPELINES, ROWS, first_rows
from lanewise.profiling.contestant import Call

FOLDER = platformdirs.user_cache_path("lanewise-benchmarks") / "tabular"


def prepared(name: str) -> Path:
    """The model's file, with its feeds and its estimator beside it. They are kept between runs."""
    path = FOLDER / f"{''.join(filter(str.isalnum, name))}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        pipeline = PIPELINES[name]()
        path.with_suffix(".feeds").write_bytes(pickle.dumps(pipeline.feeds))
        path.with_suffix(".estimator").write_bytes(pickle.dumps(pipeline.estimator))
        path.write_bytes(pipeline.content)
    return path


def _loaded(path: Path, suffix: str) -> Any:
    return pickle.loads(path.with_suffix(suffix).read_bytes())


def _runtime(runtime: str, path: Path, rows: int, threads: int) -> Call:
    feeds = first_rows(_loaded(path, ".feeds"), rows)
    return functools.partial(contestants.open_model(runtime, path, threads), feeds)


def _library(library: str, path: Path, rows: int, threads: int) -> Call:
    """Each one's booster, without the scikit-learn wrapper around it."""
    estimator, x = _loaded(path, ".estimator"), _loaded(path, ".feeds")["X"][:rows]
    if library == "xgboost":
        booster = estimator.get_booster()
        booster.set_param("nthread", threads)
        return functools.partial(booster.inplace_predict, x)
    return functools.partial(estimator.booster_.predict, x, num_threads=threads)


def _lleaves(folder: Path, path: Path, rows: int, threads: int) -> Call:
    """It needs an older llvmlite, which replaces Lanewise's in this process."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
        for name in [name for name in sys.modules if name.startswith("llvmlite")]:
            del sys.modules[name]
    import lleaves

    estimator, x = _loaded(path, ".estimator"), _loaded(path, ".feeds")["X"][:rows]
    estimator.booster_.save_model(path.with_suffix(".txt"))
    model = lleaves.Model(str(path.with_suffix(".txt")))
    model.compile(cache=str(path.with_suffix(".o")))
    return functools.partial(model.predict, x.astype(np.float64), n_jobs=threads)


def _setups(name: str, path: Path, rows: int, lleaves: Path | None) -> dict[str, harness.Setup]:
    setups = {n: functools.partial(_runtime, n, path, rows) for n in (harness.OURS, "onnxruntime")}
    for library in (library for library in ("xgboost", "lightgbm") if library in name.lower()):
        setups[library] = functools.partial(_library, library, path, rows)
    if lleaves and "lightgbm" in setups:
        setups["lleaves"] = functools.partial(_lleaves, lleaves, path, rows)
    return dict(setups)


def _verdict(results: list[harness.Result]) -> str:
    def ratios(cases: list[harness.Result]) -> str:
        timed = [r.seconds for r in cases if r.seconds.keys() >= {harness.OURS, "onnxruntime"}]
        found = sorted(seconds["onnxruntime"] / seconds[harness.OURS] for seconds in timed)
        return f"{found[0]:.1f}x to {found[-1]:.1f}x" if found else "not measured"

    forests = [r for r in results if r.case in {f"{name}: {ROWS}" for name in FORESTS}]
    return (
        f"Over onnxruntime: {ratios(forests)} for forests on {ROWS:,} rows, and {ratios(results)} "
        f"in all. {harness.summary(results)} Each case ends with its number of rows."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, ROWS])
    parser.add_argument("--seconds", type=float, default=0.3)
    parser.add_argument("--lleaves", type=Path, metavar="FOLDER")
    parser.add_argument("--out", type=Path, help="a Markdown file for the results")
    options = parser.parse_args()
    paths = {name: prepared(name) for name in PIPELINES if options.match in name}
    with harness.Race(options.seconds) as race:
        for name, path in paths.items():
            takes_a_dict = dict in map(type, _loaded(path, ".feeds").values())
            for rows in [1] if takes_a_dict else options.rows:
                setups = _setups(name, path, rows, options.lleaves)
                race.run(f"{name}: {rows}", options.threads, setups)
    print(_verdict(race.results))
    if options.out:
        harness.save(race.results, options.out, _verdict(race.results))


if __name__ == "__main__":
    main()
