"""What the rewrites gain. A ratio is the other contestant's time over Lanewise's.

python -m benchmarks.rewrites without selected_earlier 'reranker*'   # zoo models, less one rule
python -m benchmarks.rewrites joined -t 1 2    # products of one input, beside the same made one
"""

import argparse
import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import harness, models, zoo

# The depth, and the columns of each product.
GROUPS = {
    "heads": (64, (4, 4, 8)),
    "tiny-qkv": (64, (64, 64, 64)),
    "qkv": (384, (384, 384, 384)),
    "grouped-qkv": (576, (576, 192, 192)),
    "gate-up": (576, (1536, 1536)),
}
_LAYERS = 4
_TURNS = 20  # the differences are small beside the drift of a machine's speed


def _call(model: Path | bytes, feeds: zoo.Feeds, left_out: str, threads: int) -> harness.Call:
    from lanewise.formats import files
    from lanewise.rewrites.order import RULES
    from lanewise.runtime.settings import Settings
    from lanewise.session.loaded import LoadedModel

    RULES[:] = [rule for rule in RULES if rule.name != left_out]
    uncached = replace(files.load(model), key="")
    feeds = zoo.unpickled(feeds)
    return functools.partial(LoadedModel(uncached, Settings(threads)).run, None, feeds)


def products(depth: int, widths: Sequence[int], *, joined: bool, integer: bool) -> bytes:
    """Layers of products with biases, each of which an attention-like reader takes in."""
    import onnx

    rng, lines, constants = np.random.default_rng(0), [], {}
    for layer in range(_LAYERS):
        x = f"x{layer}"
        if integer:
            lines.append(f"c{x}, s{x}, z{x} = DynamicQuantizeLinear({x}) f{x} = Mul(s{x}, step)")
        names = [f"p{layer}_{number}" for number in range(len(widths))]
        for y, width in [(f"j{layer}", sum(widths))] if joined else zip(names, widths, strict=True):
            w = rng.normal(0, depth**-0.5, (depth, width)).astype(np.float32)
            constants[f"w{y}"] = (w * 500).astype(np.int8) if integer else w
            constants[f"b{y}"] = rng.standard_normal(width, np.float32)
            lines.append(
                f"i{y} = MatMulInteger(c{x}, w{y}, z{x}) r{y} = Cast<to=1>(i{y}) "
                f"m{y} = Mul(r{y}, f{x})"
                if integer
                else f"m{y} = MatMul({x}, w{y})"
            )
            lines.append(f"{y} = Add(m{y}, b{y})")
        if joined:
            lines.append(f"{', '.join(names)} = Split<axis=1>(j{layer}, widths)")
        peaks = [f"k{y}" for y in names]
        lines += [f"k{y} = ReduceMax<axes=[1]>({y})" for y in names]
        lines.append(f"x{layer + 1} = Mean({x}, {', '.join(peaks)})")
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        g (float[N, {depth}] x0) => (float[N, {depth}] x{_LAYERS}) {{ {" ".join(lines)} }}""")
    constants |= {"step": np.array(0.002, np.float32), "widths": np.array(widths)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in constants.items())
    return bytes(model.SerializeToString())


def joined(race: harness.Race, options: argparse.Namespace) -> None:
    for name, integer in itertools.product(options.groups or GROUPS, (False, True)):
        depth, widths = GROUPS[name]
        apart, one = (products(depth, widths, joined=way, integer=integer) for way in (False, True))
        for rows, threads in itertools.product(options.rows, options.threads):
            feeds = {"x0": zoo.smooth(rows, depth)}
            setups = {
                harness.OURS: functools.partial(_call, one, feeds, "shared_input"),
                "apart": functools.partial(_call, apart, feeds, "shared_input"),
            }
            race.run(f"{name}{'-int8' * integer}:{rows}", threads, setups)


def without(race: harness.Race, options: argparse.Namespace) -> None:
    for name, path, cases in models.chosen(options.models):
        for (case, feeds), threads in itertools.product(cases.items(), options.threads):
            setups = {
                harness.OURS: functools.partial(_call, path, feeds, ""),
                "without": functools.partial(_call, path, feeds, options.rule),
            }
            race.run(f"{name}:{case}", threads, setups)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    of_models, of_products = (commands.add_parser(study.__name__) for study in (without, joined))
    of_models.add_argument("rule")
    of_models.add_argument("models", nargs="+")
    of_products.add_argument("groups", nargs="*", help=", ".join(GROUPS))
    of_products.add_argument("--rows", type=int, nargs="+", default=[1, 8, 128])
    for command, study in (of_models, without), (of_products, joined):
        command.add_argument("-t", "--threads", type=int, nargs="+", default=[1])
        command.add_argument("--seconds", type=float, default=0.3, help="for each contestant")
        command.set_defaults(study=study)
    options = parser.parse_args()
    with harness.Race(options.seconds, _TURNS) as race:
        options.study(race, options)


if __name__ == "__main__":
    main()
