#!/usr/bin/env python3
"""A Laoyao recipe as a Bridge script. Copy it, and edit the ConfigContainer at the marked line.

torchrun --nproc-per-node 8 laoyao_2b_moe_pretrain.py --data DIR --run-dir RUN [RECIPE] [key=value...]
"""

import argparse
import sys

from laoyao.api import pretrain, pretrain_config
from laoyao.errors import UserError


def main() -> int:
    """Train on this rank, and return the process's exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run-dir", required=True)
    parser.add_argument("--data")
    parser.add_argument("--heldout")
    parser.add_argument("--init-from")
    parser.add_argument("recipe_and_overrides", nargs="*", metavar="[RECIPE] [key=value...]")
    arguments = parser.parse_intermixed_args()

    recipe = None
    overrides = arguments.recipe_and_overrides
    if overrides and "=" not in overrides[0]:
        recipe, *overrides = overrides

    config = pretrain_config(
        recipe,
        run_dir=arguments.run_dir,
        data=arguments.data,
        heldout=arguments.heldout,
        init_from=arguments.init_from,
        settings=overrides,
    )
    # Edit the ConfigContainer here, such as: config.logger.log_params_norm = True
    return pretrain(config)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(f"Error: {error}")
