"""Makes the extension report, accept and select only the instruction sets of an AVX2 processor.

Python imports `sitecustomize` at startup, so every process with this folder on its PYTHONPATH is
covered. The extension is patched when it is imported, because importing it here would load torch
before the program has set up its environment.
"""

import sys
from importlib.machinery import ExtensionFileLoader, PathFinder


class PatchingLoader(ExtensionFileLoader):
    def exec_module(self, extension):
        super().exec_module(extension)
        visible = [name for name in extension.instruction_sets() if name != "avx512"]
        select = extension.use_instruction_set

        def use_instruction_set(name):
            if name not in visible:
                raise ValueError(f"this processor does not run {name}")
            select(name)

        extension.instruction_sets = visible.copy
        extension.use_instruction_set = use_instruction_set
        select(visible[-1])


class ExtensionFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if not (name.startswith("lifelong_kernels.") and name.endswith("._C")):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec:
            spec.loader = PatchingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, ExtensionFinder)
