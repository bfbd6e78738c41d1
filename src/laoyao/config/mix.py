"""The schema of a data mix: each category's mixture weight, and the datasets that supply its text."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Self
from urllib.parse import unquote

import xxhash
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from laoyao.config.schema import ConfigDict, Schema, read_config
from laoyao.errors import suggest_match

DEFAULT_MIX = "laoyao-200b"
MAX_CATEGORY_NAME_LENGTH = 64
# The hash of the shipped mix's categories in release 0.1.0, whose sources had no weights.
PREVIOUS_DEFAULT_MIX_HASH = "27c031344034e2e4"
HIVE_CATEGORY_PREFIX = "category="
SEPARATOR_PATTERN = re.compile(r"""[\s\-./\\:;,&='"()\[\]{}|]+""")


def normalize_category_name(name: str) -> str:
    """Return the canonical spelling of a category's name, which is also a valid directory name.

    Letter case and the choice of separator do not distinguish two names, and every other character does.
    """
    name = name.strip()
    if name.lower().startswith(HIVE_CATEGORY_PREFIX):  # a Hive-style partition directory
        name = unquote(name[len(HIVE_CATEGORY_PREFIX) :])
    name = unicodedata.normalize("NFKC", name).strip().lower()
    name = re.sub(r"[^\w+#]", _escape_symbol, SEPARATOR_PATTERN.sub("_", name))
    if len(name) <= MAX_CATEGORY_NAME_LENGTH:
        return name
    digest = xxhash.xxh32_hexdigest(name.encode())
    return name[: MAX_CATEGORY_NAME_LENGTH - len(digest)] + digest


def _escape_symbol(match: re.Match[str]) -> str:
    is_combining_mark = unicodedata.category(match[0]).startswith("M")  # part of a word, as in Hindi or Thai
    return match[0] if is_combining_mark else f"u{ord(match[0]):04x}"


class Source(Schema):
    """A dataset on a hub, and the filters that select its rows."""

    repo: str = ""
    """Dataset repository on Hugging Face."""
    modelscope: str = ""
    """Dataset repository on ModelScope, if it differs from `repo`."""
    revision: str | None = None
    """Branch, tag or commit to download."""
    files: tuple[str, ...] = ("*",)
    """Glob patterns of the files to download."""
    text: str = "text"
    """Name of the text column, or a template over several columns, such as `{question} {answer}`."""
    at_least: dict[str, float] = Field(default_factory=dict)
    """Row filter: the minimum value of each named column."""
    one_of: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Row filter: the allowed values of each named column, compared case-insensitively."""
    licence: str = "not stated"
    """The dataset's licence, which is printed before a download."""
    bytes_per_token: PositiveFloat = 3.0
    """Estimated file bytes per token that passes the filters. `download` uses it until `tokenize` has measured it."""
    weight: PositiveFloat | None = None
    """Relative part of the category's token budget. Set it for all of a category's sources, or for none."""

    @field_validator("files", mode="before")
    @classmethod
    def _wrap_single_pattern(cls, patterns: object) -> object:
        return [patterns] if isinstance(patterns, str) else patterns

    @model_serializer(mode="wrap")
    def _omit_unset_weight(self, serialize: SerializerFunctionWrapHandler) -> ConfigDict:
        """Stored settings are compared and hashed in this form, so a mix without weights must keep it."""
        return {key: value for key, value in serialize(self).items() if key != "weight" or value is not None}

    @property
    def directory_name(self) -> str:
        """The name of the download directory, inside the category's directory."""
        return re.sub(r"[^\w-]+", "--", self.repo)

    @property
    def has_filters(self) -> bool:
        return bool(self.at_least or self.one_of)


class Category(Schema):
    """One component of the mixture."""

    share: NonNegativeFloat
    """Mixture weight. The weights of all categories are normalized to sum to 1."""
    filler: str | None = None
    """Fallback category, which supplies the tokens that this one lacks. With `none`, all other categories do."""
    sources: tuple[Source, ...] = ()
    """Datasets. Without weights, they fill the category's token budget in this order."""

    @model_validator(mode="before")
    @classmethod
    def _expand_weight_shorthand(cls, value: object) -> object:
        """`code = 0.1` is short for `code = { share = 0.1 }`."""
        return value if isinstance(value, dict | Category) else {"share": value}

    @field_validator("filler")
    @classmethod
    def _normalize_fallback_name(cls, name: str | None) -> str | None:
        return None if name is None else normalize_category_name(name)

    @model_validator(mode="after")
    def _validate_source_weights(self) -> Self:
        if len({source.weight is None for source in self.sources}) > 1:
            raise ValueError("only some sources have a weight; set it for all of them, or for none")
        return self


class Mix(Schema):
    """A weighted mixture of data categories."""

    total_tokens: PositiveInt | None = None
    """Token budget of the corpus. Downloading and tokenizing stop when a category has its weight's fraction of it."""
    categories: dict[str, Category]
    """A table for each category, or only its mixture weight."""

    @field_validator("categories")
    @classmethod
    def _normalize_category_names(cls, categories: dict[str, Category]) -> dict[str, Category]:
        spellings: dict[str, str] = {}
        for spelling in categories:
            first_spelling = spellings.setdefault(normalize_category_name(spelling), spelling)
            if first_spelling != spelling:
                raise ValueError(f"'{first_spelling}' and '{spelling}' name the same category; rename one")
        return {name: categories[spelling] for name, spelling in spellings.items()}

    @model_validator(mode="after")
    def _validate_categories(self) -> Self:
        if not any(category.share for category in self.categories.values()):
            raise ValueError("no category has a share above 0; give at least one a positive share")
        for name, category in self.categories.items():
            other_names = self.categories.keys() - {name}
            if category.filler is not None and category.filler not in other_names:
                suggestion = suggest_match(category.filler, other_names)
                raise ValueError(f"categories.{name}.filler='{category.filler}' must name another category{suggestion}")
        return self

    def to_dict(self) -> ConfigDict:
        """Return the fields as nested JSON values, omitting those that are None."""
        return self.model_dump(mode="json", exclude_none=True)

    def keep_previous_defaults(self, stored_mix: "Mix | None") -> Self:
        """Return this mix, but if it is the shipped one, with the earlier version of it that `stored_mix` may be."""
        if stored_mix is None or stored_mix.categories == self.categories:
            return self
        stored_categories = stored_mix.model_dump(mode="json", exclude_defaults=True)["categories"]
        is_previous_default = (
            xxhash.xxh3_64_hexdigest(json.dumps(stored_categories).encode()) == PREVIOUS_DEFAULT_MIX_HASH
        )
        if is_previous_default and self.categories == load_mix().categories:
            return self.model_copy(update={"categories": stored_mix.categories})
        return self

    @property
    def shares(self) -> dict[str, float]:
        """The mixture weights, normalized to sum to 1."""
        total_weight = sum(category.share for category in self.categories.values())
        return {name: category.share / total_weight for name, category in self.categories.items()}

    def compute_budgets(self, token_counts: Mapping[str, int], exhausted_categories: Iterable[str]) -> dict[str, float]:
        """Divide `total_tokens` among the categories by weight. Without `total_tokens` the result is empty.

        `exhausted_categories` names the categories that cannot grow beyond their `token_counts`. The deficit of each
        is added to the budget of its fallback category.
        """
        if self.total_tokens is None:
            return {}
        base_budgets = {name: weight * self.total_tokens for name, weight in self.shares.items()}
        budgets = dict(base_budgets)
        for name in exhausted_categories:
            fallback = self.categories[name].filler
            if fallback:
                budgets[fallback] += max(0.0, base_budgets[name] - token_counts.get(name, 0))
        return budgets

    def fit_shares(self, max_weights: dict[str, float]) -> dict[str, float]:
        """Return the normalized weights, with each capped at `max_weights` and the excess redistributed.

        A category that `max_weights` omits is capped at 0. The result sums to less than 1 only if every category
        has reached its cap.
        """
        weights = self.shares
        caps = {name: max_weights.get(name, 0.0) for name in weights}
        capped_names: set[str] = set()
        while True:
            name = next((name for name in weights if weights[name] > caps[name]), None)
            if name is None:
                return weights
            excess = weights[name] - caps[name]
            weights[name] = caps[name]
            capped_names.add(name)
            recipients = self._select_recipients(name, capped_names)
            for recipient, recipient_weight in recipients.items():
                weights[recipient] += excess * recipient_weight / sum(recipients.values())

    def _select_recipients(self, name: str, capped_names: set[str]) -> dict[str, float]:
        """Return the categories that receive the excess weight of category `name`, and their relative weights."""
        fallback = self.categories[name].filler
        if fallback is not None and fallback not in capped_names:
            return {fallback: 1.0}
        return {other: weight for other, weight in self.shares.items() if other not in capped_names and weight > 0}


def load_mix(name: str = DEFAULT_MIX) -> Mix:
    """Load a shipped mix or a TOML file."""
    return Mix.from_dict(read_config("mix", name), name)
