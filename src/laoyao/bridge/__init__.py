"""The only package that imports Megatron. Importing it applies the workarounds that Megatron needs on this machine."""

from laoyao.utils.processes import suspend_gc_for_imports

with suspend_gc_for_imports():
    from laoyao.bridge import compat

    compat.apply_workarounds()
