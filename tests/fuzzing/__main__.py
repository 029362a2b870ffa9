"""Runs a range of cases, and fails unless each one ends in an answer or a LanewiseError."""

import argparse
from pathlib import Path

from fuzzing import campaign

parser = argparse.ArgumentParser("python -m fuzzing", description=__doc__)
parser.add_argument("kind", choices=["graphs", "control", "onnx", "tflite"])
parser.add_argument("start", type=int)
parser.add_argument("stop", type=int, nargs="?", help="without it, run one case in this process")
parser.add_argument("--seeds", type=Path, help="see fuzzing/collect.py")
options = parser.parse_args()
case = campaign.prepare(options.kind, options.seeds)
if options.stop is None:
    campaign.guards.state.at_end = options.start % 4 > 0
    case(options.start)
else:
    counts = campaign.run(case, range(options.start, options.stop))
    print("\n".join(f"{count:6} {kind}" for kind, count in counts.most_common()))
    raise SystemExit(not counts.keys() <= {*campaign.FINE})
