"""What all the programs of one model share: their target, its weights and its arenas."""

import weakref

from lanewise import cache, extensions
from lanewise.dtypes import Array
from lanewise.jit import compiler, helpers
from lanewise.jit.targets import Target, host
from lanewise.model.constants import Constant
from lanewise.model.graph import Model
from lanewise.model.limits import MOST_GROWTH
from lanewise.runtime import block_loop, prepared
from lanewise.runtime.settings import Settings
from lanewise.runtime.weights import Weights


class Resources:
    """Without a `key`, nothing of the model goes to the plan cache.

    Without a `target`, it takes the best that the model was prepared for, or else this machine.
    """

    def __init__(self, model: Model, settings: Settings, target: Target | None = None) -> None:
        self.model, self.constants, self.settings = model, model.constants, settings
        self.arenas: list[Array] = []
        self.heaps: list[Array] = []  # see `heap`; these too are the ones that no call is using
        self.generators: dict[str, object] = {}  # of its random nodes
        self.allowance = settings.memory_limit + MOST_GROWTH * model.file_bytes
        self.operators = {node.operator for node in model.graph.all_nodes()}
        self._own_strings = set(model.strings or ())
        cacheable = bool(model.key) and not extensions.may_shape(self.operators)
        self.build = prepared.best(model.key, settings.precision) if cacheable else None
        self.target = target or (self.build.target if self.build else host())
        self.key = cache.digest(model.key, compiler.target_key(self.target)) if cacheable else ""
        self.weights = Weights(model, self.allowance, self.operators, self.build)
        if not self.key or not (self.build or cache.find(self.key)):
            from lanewise.ops import registry  # the check imports every operator

            if not self.operators.isdisjoint(registry.CONTROL_FLOW):
                helpers.compile_ahead([block_loop.trace])
            registry.check(model.graph)
            if self.key:
                cache.write(self.key, b"checked")

    @property
    def derived(self) -> weakref.WeakValueDictionary[str, Constant]:
        return self.weights.derived

    def added_strings(self) -> dict[int, str]:
        """Those that planning has made, which the constants of a program may stand for."""
        every = (self.model.strings or {}).copy()
        return {code: every[code] for code in every.keys() - self._own_strings}
