"""`lanewise compare`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Exit, Option

from lanewise.cli import arguments, inputs, output, peers
from lanewise.cli.run import flattened
from lanewise.dtypes import Array
from lanewise.errors import quote
from lanewise.profiling.contestant import new_process
from lanewise.runtime.settings import Settings
from lanewise.session.loaded import LoadedModel

DIFFERENT = 3  # the exit status
_TOLERANCES = {"float32": 1e-4, "fast": 1e-2}


@dataclass(frozen=True)
class Difference:
    tensor: str
    node: str
    agrees: bool
    absolute: float = 0.0
    relative: float = 0.0  # to the largest magnitude in the peer's tensor
    detail: str = ""


def _difference(name: str, node: str, ours: Array, theirs: Array, tolerance: float) -> Difference:
    if ours.shape != theirs.shape or ours.dtype.kind != theirs.dtype.kind:
        types = " against ".join(f"{x.dtype}{list(x.shape)}" for x in (ours, theirs))
        return Difference(name, node, False, np.inf, np.inf, types)
    unequal = (ours != theirs) & ((ours == ours) | (theirs == theirs))  # NaN matches NaN
    if not unequal.any():
        return Difference(name, node, True)
    errors, peak = unequal.astype(np.float64), 1.0
    if ours.dtype.kind != "U":
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num(
                np.abs(ours.astype(np.float64) - theirs), nan=np.inf, posinf=np.inf
            )
        errors = np.where(unequal, gaps, 0)
        peak = float(np.abs(theirs[np.isfinite(theirs)].astype(np.float64)).max(initial=0)) or 1.0
    at = np.unravel_index(np.argmax(errors + unequal), ours.shape)
    error, index = float(errors[at]), [int(i) for i in at]
    # Integers must be equal.
    agrees = ours.dtype.kind == "f" and error <= max(tolerance, np.finfo(ours.dtype).eps) * peak
    detail = (
        f"{ours[at]!s} against {theirs[at]!s} at {index}; {unequal.sum()} of {ours.size} differ"
    )
    return Difference(name, node, bool(agrees), error, error / peak, detail)


def _differences(
    loaded: LoadedModel, feeds: Any, theirs: Mapping[str, Any], names: list[str], tolerance: float
) -> list[Difference]:
    loaded.state.clear()
    nodes = {name: node.label for node in loaded.model.graph.nodes for name in node.outputs}
    differences = []
    for name, value in zip(names, loaded.run(names, feeds), strict=True):
        ours, peer = dict(flattened(name, value)), dict(flattened(name, theirs[name]))
        for part in ours | peer:
            mine, other = (side.get(part, np.empty(0, bool)) for side in (ours, peer))
            differences.append(_difference(part, nodes.get(name, ""), mine, other, tolerance))
    return differences


def cost_of_fast(loaded: LoadedModel, feeds: Any) -> list[Difference]:
    """How far each output moves from that of `loaded`, with a precision of "fast"."""
    names = [port.name for port in loaded.model.graph.outputs]
    exact = dict(zip(names, loaded.run(names, feeds), strict=True))
    fast = LoadedModel(loaded.model, Settings(loaded.settings.threads, precision="fast"))
    return _differences(fast, feeds, exact, names, _TOLERANCES["fast"])


def _peer_tensors(peer: peers.Peer, loaded: LoadedModel, path: Path, feeds: Any) -> dict[str, Any]:
    names = {*loaded.tensor_names(), *(port.name for port in loaded.model.graph.outputs)}
    with new_process() as process:
        if peer == "onnxruntime":
            return peers.ask(process, peer, peers.onnxruntime_tensors, path, feeds, names)
        values = enumerate(loaded.model.metadata["values"])
        indices = {name: index for index, name in values if name in names}
        return peers.ask(process, peer, peers.litert_tensors, path, feeds, indices)


def compare(
    model: arguments.ModelFile,
    items: arguments.Inputs = None,
    dimensions: arguments.Dimensions = None,
    against: Annotated[
        peers.Peer | None, Option(help="By default, the one that reads the model's format.")
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(
            min=0,
            help="For floats, as a share of a tensor's largest magnitude. "
            "By default 1e-4, or 1e-2 with --precision fast.",
        ),
    ] = None,
    threads: arguments.Threads = 0,
    precision: arguments.Precision = "float32",
    as_json: arguments.Json = False,
) -> None:
    """Name the first tensor at which onnxruntime or LiteRT differs.

    Inputs that are not given are generated. Exits with 3 if an output differs.
    """
    tolerance = _TOLERANCES[precision] if tolerance is None else tolerance
    with output.working("Comparing"):
        loaded = arguments.load(model, threads, precision)
        peer = peers.peer_for(loaded.model, against)
        feeds = inputs.complete(loaded.model, items, dimensions)
        loaded.run(None, feeds)  # a wrong input gets Lanewise's message, not the peer's
        theirs = _peer_tensors(peer, loaded, model, feeds)
        # The outputs get a run of their own, since fetching a tensor undoes the fusion around it.
        names = [port.name for port in loaded.model.graph.outputs]
        outputs = _differences(loaded, feeds, theirs, names, tolerance)
        inner = [name for name in loaded.tensor_names() if name in theirs]
        tensors = _differences(loaded, feeds, theirs, inner or names, tolerance)
    first = next((d for d in (*tensors, *outputs) if not d.agrees), None)
    agree = all(difference.agrees for difference in outputs)
    if as_json:
        output.show_json(
            {
                "against": peer,
                "precision": precision,
                "agree": agree,
                "tensors_compared": len(tensors),
                "first_difference": first and asdict(first),
                "outputs": [asdict(difference) for difference in outputs],
            }
        )
    else:
        rows = (
            [d.tensor, f"{d.absolute:.3g}", f"{d.relative:.3g}", "yes" if d.agrees else "no"]
            for d in outputs
        )
        output.show_table(["Output", ">Largest error", ">Relative", f"Agrees with {peer}"], rows)
        output.show()
        if first is None:
            output.show(f"All {len(tensors)} tensors agree.")
        else:
            output.show(f"The two first part at {quote(first.tensor)}, from {first.node},")
            output.show(f"by {first.absolute:.3g} ({first.relative:.3g} relative): {first.detail}.")
    if not agree:
        raise Exit(DIFFERENT)
