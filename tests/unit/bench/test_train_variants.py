"""How the training benchmark selects among a variant's candidates."""

from unittest import mock

from laoyao.bench.train import load_benchmark_recipe
from laoyao.bench.train_variants import Variant, VariantFactory
from laoyao.plan.hardware import get_gpu_by_name
from laoyao.utils import dependencies
from laoyao.utils.subprocess_call import CallError, CallOutOfMemoryError


def create_candidate(step_seconds):
    return mock.Mock(return_value={"seconds": [step_seconds]})


def create_failing_candidate(error_type, message):
    return mock.Mock(side_effect=error_type(message, ""))


def test_variant_selects_the_first_candidate_that_fits():
    fitting_candidate = create_candidate(2.0)
    variant = Variant(
        [[create_failing_candidate(CallOutOfMemoryError, "killed"), fitting_candidate, create_candidate(1.0)]]
    )
    variant.run_round()
    assert variant.alternatives[0][0] is fitting_candidate
    assert variant.results == [{"seconds": [2.0]}]
    assert variant.error is None


def test_variant_stops_at_an_error_that_only_mentions_memory():
    variant = Variant([[create_failing_candidate(CallError, "illegal memory access"), create_candidate(1.0)]])
    variant.run_round()
    assert variant.results == []
    assert variant.error == "illegal memory access"


def test_variant_skips_failed_and_slower_alternatives():
    fastest_candidate = create_candidate(1.0)
    candidates = [create_candidate(2.0), create_failing_candidate(CallError, "no compiler"), fastest_candidate]
    variant = Variant([[candidate] for candidate in candidates])
    variant.run_round()
    assert variant.alternatives == [[fastest_candidate]]
    assert variant.error is None


def test_reference_runs_on_transformer_engine_with_its_fastest_attention(monkeypatch):
    monkeypatch.setattr(dependencies, "can_import_transformer_engine", lambda: True)
    monkeypatch.setattr(dependencies, "get_versions", lambda _packages: {"flash-attn": "2.8"})
    recipe = load_benchmark_recipe("laoyao-2b", ["layers=torch", "own_kernels=true"], None, 1)
    factory = VariantFactory(recipe, get_gpu_by_name("H100"), 1, mock.Mock())
    timed_recipes = []

    def time_megatron(timed_recipe, _tiles, _rank_count):
        timed_recipes.append(timed_recipe)
        return {"seconds": [1.0]}

    factory._time_megatron = time_megatron
    factory.create_variants()["reference"].run_round()
    settings = [
        (timed.layers, timed.own_kernels, timed.attention_backend, timed.micro_batch_size) for timed in timed_recipes
    ]
    assert settings == [("te", False, "auto", 2), ("te", False, "flash", 2)]
