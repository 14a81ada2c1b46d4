"""Earlier import paths, which stay valid and name the same modules."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

MOVED = {
    "_torch": "_compat.torch",
    "_tracing": "_compat.tracing",
    "agreement": "_runtime.agreement",
    "autograd_walk": "_runtime.autograd_walk",
    "bench": "tools.bench",
    "checking": "tools.check",
    "compiler": "models.graph",
    "compiler.blocks": "models.transformers.compiled",
    "compiler.driver": "models.graph.model",
    "compiler.rules": "models.graph.strategies",
    "handles": "_runtime.handles",
    "integrations.blocks": "models.modules",
    "integrations.hf": "models.transformers",
    "integrations.parallelize": "models.parallelize",
    "opaque": "_runtime.opaque",
    "plan": "tools.plan",
    "randomness": "_runtime.randomness",
    "world": "_runtime.world",
}


class _Moved(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        for old in sorted(MOVED, key=len, reverse=True) if name.startswith("seqpar.") else ():
            if f"{name}.".startswith(f"seqpar.{old}."):
                new = name.replace(old, MOVED[old], 1)
                return find_spec(new) and ModuleSpec(name, self, loader_state=new)
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = import_module(module.__spec__.loader_state)


def keep_old_paths() -> None:
    # First, or a file in a moved package would be loaded a second time under its old name.
    sys.meta_path.insert(0, _Moved())
