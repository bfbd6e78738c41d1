"""The schemas of the configuration files: model shapes, recipes, mixes, clusters and sweeps."""

from laoyao.config.mix import Category, Mix, Source, load_mix
from laoyao.config.recipe import Recipe, load_recipe
from laoyao.config.shape import Shape

__all__ = ["Category", "Mix", "Recipe", "Shape", "Source", "load_mix", "load_recipe"]
