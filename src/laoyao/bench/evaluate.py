"""`laoyao bench eval` compares scoring with lm-eval. `laoyao bench generate` measures the KV cache's speedup."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from laoyao.data.heldout import Item, read_items, sample_items
from laoyao.evaluate.items import encode_items
from laoyao.evaluate.scoring import Scorer, ScoringRequest
from laoyao.inference.loading import LoadedModel, load_model
from laoyao.utils import dependencies
from laoyao.utils.logging import logger

LM_EVAL_BATCH_SIZES = (1, 4, 16, 64)
TUNING_ITEM_COUNT = 42
MAX_TUNING_SLOWDOWN = 1.2  # the search ends at a batch size that takes this many times as long as the best


def _time_call[T](function: Callable[[], T]) -> tuple[float, T]:
    """Return the duration of the call in seconds, and its result."""
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def _create_requests(loaded_model: LoadedModel, items: Sequence[Item]) -> list[ScoringRequest]:
    encoded_items = encode_items(loaded_model.prompt_tokenizer, items, loaded_model.context_length)
    return [encoded_item.request for encoded_item in encoded_items]


def _score_with_laoyao(loaded_model: LoadedModel, items: Sequence[Item]) -> list[float]:
    scorer = Scorer(loaded_model)
    return [score for scores in scorer(_create_requests(loaded_model, items)) for score in scores]


def score_with_lm_eval(loaded_model: LoadedModel, requests: Sequence[ScoringRequest], batch_size: int) -> list[float]:
    """Return lm-eval's log-likelihood of every continuation.

    lm-eval receives token ids, because it would place some boundaries between prompt and continuation differently.
    """
    from lm_eval.models.huggingface import HFLM

    logging.getLogger("lm_eval").setLevel(logging.ERROR)  # it warns about every model that is already loaded
    baseline = HFLM(
        loaded_model.model,
        tokenizer=loaded_model.prompt_tokenizer.tokenizer,
        batch_size=batch_size,
        max_length=loaded_model.context_length,
    )
    lm_eval_requests = [
        (None, request.prompt, continuation) for request in requests for continuation in request.continuations
    ]
    return [score for score, _is_greedy in baseline._loglikelihood_tokens(lm_eval_requests, disable_tqdm=True)]


def _tune_lm_eval_batch_size(loaded_model: LoadedModel, items: Sequence[Item]) -> int:
    """Return the batch size at which lm-eval scores a sample of `items` fastest."""
    requests = _create_requests(loaded_model, sample_items(items, TUNING_ITEM_COUNT))
    score_with_lm_eval(loaded_model, requests[:2], batch_size=1)  # warm-up
    seconds_by_batch_size: dict[int, float] = {}
    for batch_size in LM_EVAL_BATCH_SIZES:
        seconds, _ = _time_call(partial(score_with_lm_eval, loaded_model, requests, batch_size))
        seconds_by_batch_size[batch_size] = seconds
        logger.info(f"lm-eval at batch size {batch_size}: {seconds:.1f} s for {len(requests)} items")
        if seconds > MAX_TUNING_SLOWDOWN * min(seconds_by_batch_size.values()):
            break
    return min(seconds_by_batch_size, key=lambda batch_size: seconds_by_batch_size[batch_size])


def run_eval_benchmark(
    model_name: str, data_path: Path, device_name: str, dtype_name: str, max_items: int | None
) -> dict[str, Any]:
    """Time lm-eval and `Scorer` on the same items, and return the `--json` result.

    Loading the model is not timed. Laoyao's time includes encoding the items, and lm-eval's does not.
    """
    dependencies.require_modules("lm_eval", extra="bench")
    items = sample_items(read_items(data_path), max_items)
    loaded_model = load_model(model_name, device_name, dtype_name)
    requests = _create_requests(loaded_model, items)
    batch_size = _tune_lm_eval_batch_size(loaded_model, items)

    # lm-eval runs first, because Scorer modifies the model.
    lm_eval_seconds, expected_scores = _time_call(lambda: score_with_lm_eval(loaded_model, requests, batch_size))
    laoyao_seconds, actual_scores = _time_call(lambda: _score_with_laoyao(loaded_model, items))
    differences = [abs(actual - expected) for actual, expected in zip(actual_scores, expected_scores, strict=True)]
    return {
        "items": len(items),
        "seconds": {"laoyao": laoyao_seconds, "lm_eval": lm_eval_seconds},
        "lm_eval_batch_size": batch_size,
        "ratios": {"lm_eval": lm_eval_seconds / laoyao_seconds},
        "largest_difference": max(differences),
    }


def run_generate_benchmark(
    model_name: str, device_name: str, dtype_name: str, prompt_length: int, new_token_count: int
) -> dict[str, Any]:
    """Time greedy generation from a random prompt with and without the KV cache, and return the `--json` result."""
    loaded_model = load_model(model_name, device_name, dtype_name)
    vocab_size = len(loaded_model.prompt_tokenizer.tokenizer)
    input_ids = torch.randint(vocab_size, (1, prompt_length), generator=torch.Generator())
    input_ids = input_ids.to(loaded_model.model.device)

    def generate_ids(token_count: int, *, use_cache: bool) -> list[int]:
        output_ids = loaded_model.model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            do_sample=False,
            use_cache=use_cache,
            min_new_tokens=token_count,
            max_new_tokens=token_count,
        )
        return output_ids[0].tolist()

    generate_ids(2, use_cache=True)  # warm-up
    cached_seconds, cached_ids = _time_call(lambda: generate_ids(new_token_count, use_cache=True))
    uncached_seconds, uncached_ids = _time_call(lambda: generate_ids(new_token_count, use_cache=False))
    return {
        "seconds": {"cached": cached_seconds, "uncached": uncached_seconds},
        "ratios": {"uncached": uncached_seconds / cached_seconds},
        "equal": cached_ids == uncached_ids,
    }
