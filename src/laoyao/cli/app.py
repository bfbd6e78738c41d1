"""The Typer application, and the options and helpers that several commands use.

Each command imports its implementation inside its function, so that `--help` starts quickly.
"""

import json
from typing import Annotated, Any

import typer

app = typer.Typer(
    name="laoyao",
    help="Pretrain a mixture-of-experts model on Megatron-Bridge, from parquet to a scored Hugging Face model.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
RecipeAndOverrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RECIPE] [KEY=VALUE]...", help="A shipped recipe or a TOML file, followed by overrides."),
]


def create_option(help: str, *names: str, **options: Any) -> object:
    """Return a `typer.Option` with the help text first. `names` replace the flag that Typer would derive."""
    return typer.Option(*names, help=help, **options)


def split_recipe(arguments: list[str] | None) -> tuple[str | None, list[str]]:
    """Split `[RECIPE] [KEY=VALUE]...` into the recipe's name, or None, and the overrides."""
    if not arguments:
        return None, []
    key, separator, _ = arguments[0].partition("=")
    is_override = separator == "=" and "/" not in key  # a path, such as runs/lr=1/recipe.toml, may contain "="
    if is_override:
        return None, arguments
    return arguments[0], arguments[1:]


def print_json(result: object) -> None:
    """Print `result` to standard output as JSON. Values that JSON lacks, such as paths, become strings."""
    print(json.dumps(result, indent=1, ensure_ascii=False, default=str))


ModelDir = Annotated[str, create_option("An export, a Hugging Face causal model, a run directory or a checkpoint.")]
TokenizerDir = Annotated[str | None, create_option("The tokenizer, if none was saved with the model.")]
Device = Annotated[str, create_option("auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str, create_option("float32, bfloat16, float16 or auto.")]
Nproc = Annotated[int | None, create_option("Number of ranks on this node.  [default: one per GPU]", min=1)]
