"""A model that is ready to run, for any choice of inputs and outputs by name."""

import contextlib
import functools
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from lanewise.dtypes import STRING
from lanewise.errors import InvalidInputError, LanewiseError, listed, quote
from lanewise.jit import forks
from lanewise.model import strings
from lanewise.model.graph import Graph, Model, Port
from lanewise.runtime.bound import labels
from lanewise.runtime.loans import Loan
from lanewise.runtime.resources import Resources
from lanewise.runtime.runner import Runner, is_prepared
from lanewise.runtime.settings import Settings
from lanewise.runtime.state import Carrier, State
from lanewise.session import feeds, maps
from lanewise.session.maps import Call

MOST_SIGNATURES = 32


def with_dimensions(model: Model, sizes: Mapping[str, int]) -> Model:
    """The model with these symbolic dimensions of its inputs fixed."""

    def fixed(port: Port) -> Port:
        shape = port.shape and tuple(sizes.get(str(size), size) for size in port.shape)
        return replace(port, shape=shape)

    return replace(model, graph=replace(model.graph, inputs=tuple(map(fixed, model.graph.inputs))))


class LoadedModel:
    """`calls` maps a signature, `(*output names, None, *input names)`, to a function of inputs.

    A `Loan` may follow the inputs.
    """

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.calls: dict[tuple[str | None, ...], Call] = {}
        self._ordered: dict[tuple[tuple[Port, ...], ...], Call] = {}
        self.state: State = {}
        self._resources = Resources(model, settings)
        self._changing_calls, self._stepping = forks.Turns(), forks.Turns()

    def run(self, output_names: Sequence[str] | None, inputs: Mapping[str, Any]) -> list[Any]:
        if isinstance(output_names, str) or not isinstance(inputs, Mapping):
            given = f"{type(output_names).__name__} and {type(inputs).__name__}"
            raise InvalidInputError(
                f"run takes a list of output names (or None) and a dict of inputs, not {given}"
            )
        return self.call_for(() if output_names is None else output_names, inputs)(*inputs.values())

    def call_for(self, wanted: Collection[str], inputs: Collection[str]) -> Call:
        signature = (*wanted, None, *inputs)
        call = self.calls.get(signature)
        if call is None:
            call = self._in_any_order(self._outputs(tuple(wanted)), list(inputs))
            with self._changing_calls.lock:
                if len(self.calls) >= MOST_SIGNATURES:
                    del self.calls[next(iter(self.calls))]
                call = self.calls.setdefault(signature, call)
        return call

    def prepared_order(self, names: Collection[str]) -> list[str]:
        """The outputs of a prepared model, if `names` has them all in another order."""
        order = [port.name for port in self.model.graph.outputs] if self._resources.build else []
        is_permuted = len(names) == len(order) and [*names] != order and {*names} == {*order}
        return order if is_permuted else []

    def tensor_names(self) -> list[str]:
        """The tensors that nodes compute, in order."""
        return [name for node in self.model.graph.nodes for name in node.outputs if name]

    def _inputs(self, fed: Sequence[str]) -> tuple[Port, ...]:
        declared = self.model.graph.inputs
        ports = {port.name: port for port in (*declared, *self.model.overridable)}
        if unknown := [name for name in fed if name not in ports]:
            known = listed([port.name for port in declared])
            raise InvalidInputError(f"the model has no input {listed(unknown)}; it has {known}")
        needed = (port.name for port in declared if port.containers[:1] != ("optional",))
        if missing := [name for name in needed if name not in fed]:
            subject = f"input {listed(missing)} is" if len(missing) == 1 else ""
            raise InvalidInputError(f"{subject or f'inputs {listed(missing)} are'} missing")
        given = set(fed)
        return tuple(port for name, port in ports.items() if name in given)

    def _outputs(self, wanted: Sequence[str]) -> tuple[Port, ...]:
        graph = self.model.graph
        declared = {port.name: port for port in graph.outputs}
        known = {*self.tensor_names(), *self.model.constants, *(p.name for p in graph.inputs)}
        for name in (name for name in wanted if name not in known):
            import difflib  # slow to import

            close = difflib.get_close_matches(str(name), known, 1, 0.8)
            hint = f"try {quote(close[0])}" if close else f"its outputs are {listed(declared)}"
            raise InvalidInputError(f"the model has no tensor {quote(name)}; {hint}")
        return tuple(declared.get(name) or Port(name) for name in wanted) or graph.outputs

    def _in_any_order(self, outputs: tuple[Port, ...], fed: Sequence[str]) -> Call:
        """Plans take their inputs in the model's order, so that another makes no new plan."""
        inputs = self._inputs(fed)
        call = self._ordered.get((outputs, inputs)) or self._among_prepared(outputs, inputs)
        with self._changing_calls.lock:
            if len(self._ordered) >= MOST_SIGNATURES:
                del self._ordered[next(iter(self._ordered))]
            ordered = self._ordered.setdefault((outputs, inputs), call)
        places = {name: place for place, name in enumerate(fed)}
        if [*places] == [port.name for port in inputs]:
            return ordered
        reordered = operator.itemgetter(*(places[port.name] for port in inputs))
        return lambda *values: ordered(*reordered(values), *values[len(inputs) :])

    def _among_prepared(self, outputs: tuple[Port, ...], inputs: tuple[Port, ...]) -> Call:
        """Rather than compile, take some of the model's outputs from the programs for all."""
        every, own = self.model.graph.outputs, self._new_call(outputs, inputs)
        places = {every.index(port): None for port in outputs if port in every}
        if not self._resources.build or outputs == every or len(places) < len(outputs):
            return own
        if is_prepared(self.model.stepping(inputs, outputs), self._resources):
            return own
        whole = self.call_for((), [port.name for port in inputs])

        def picking(*values: Any) -> list[Any]:
            if len(values) == len(inputs):  # a loan is for these outputs alone
                with contextlib.suppress(LanewiseError):  # the others may fail where these do not
                    return [*map(whole(*values).__getitem__, places)]
            return own(*values)

        return picking

    def _new_call(self, outputs: tuple[Port, ...], inputs: tuple[Port, ...]) -> Call:
        graph = self.model.stepping(inputs, outputs)
        call = self._stateless(graph.outputs, graph.inputs)
        if not self.model.variables:
            return call
        fed, count = [port.name for port in inputs], len(outputs)
        carrier, stepping = Carrier(self.model, self.state, self.settings, fed), self._stepping
        label = labels([port.name for port in outputs], fed)

        def step(*values: Any) -> list[Any]:
            buffers = cast("Loan", values[-1]).buffers if len(values) > len(fed) else ()
            with stepping.lock:
                arguments = [*values[: len(fed)], *carrier.before()]
                return carrier.step(call, arguments, count, buffers, label)[:count]

        return step

    def _stateless(self, outputs: tuple[Port, ...], inputs: tuple[Port, ...]) -> Call:
        graph, limit = Graph(inputs, outputs, self.model.graph.nodes), self._resources.allowance
        absent = tuple(port for port in self.model.graph.inputs if port not in inputs)
        of_tensors = functools.partial(self._of_tensors, absent)
        return maps.with_maps(graph, limit, of_tensors)

    def _of_tensors(self, absent: tuple[Port, ...], graph: Graph) -> Call:
        inputs, texts = graph.inputs, self.model.strings
        prepare = functools.partial(feeds.checked, inputs)
        lexicon = strings.Lexicon({} if texts is None else texts, self._resources.allowance)
        if absent or any(port.containers for port in inputs):
            run_items = Runner(replace(graph, inputs=(*inputs, *absent)), self._resources).run_items
            count, nothing = len(inputs), [None] * len(absent)
            return lexicon.scoped(lambda values: run_items(*prepare(values[:count]), *nothing))
        run = Runner(graph, self._resources, prepare).run
        with_strings = [(n, port) for n, port in enumerate(inputs) if port.dtype is STRING]

        def encoding(values: list[Any]) -> list[Any]:
            for position, port in with_strings:
                values[position] = feeds.encoded(port, values[position])
            return run(*values)

        return run if texts is None else lexicon.scoped(encoding)
