import pytest

from laoyao.config import load_recipe
from laoyao.errors import UserError
from laoyao.plan.hardware import get_gpu_by_name
from laoyao.plan.planner import Planner
from laoyao.run.record import MemorySample

H100 = get_gpu_by_name("h100")
RANK_COUNT = 8
PLANNER = Planner(H100, RANK_COUNT)


def resolve_recipe(*overrides, planner=PLANNER):
    return planner.resolve_auto_settings(load_recipe("laoyao-2b", ["layers=te", *overrides]))


def create_planner_with_sample(estimated_bytes, measured_bytes):
    sample = MemorySample(hardware="H100", estimated_bytes=estimated_bytes, measured_bytes=measured_bytes)
    return Planner(H100, RANK_COUNT, memory_samples=[sample])


@pytest.fixture
def recipe():
    return resolve_recipe()


@pytest.fixture
def oversized_recipe():
    return resolve_recipe("micro_batch_size=7", "recompute=none")


@pytest.fixture
def estimated_bytes(recipe):
    return round(PLANNER.estimate_tensor_bytes(recipe))


def test_lower_measurement_does_not_change_required_bytes(recipe, estimated_bytes):
    planner = create_planner_with_sample(estimated_bytes, estimated_bytes // 2)
    assert planner.estimate_required_bytes(recipe) == PLANNER.estimate_required_bytes(recipe)


def test_higher_measurement_increases_required_bytes(recipe, estimated_bytes):
    planner = create_planner_with_sample(estimated_bytes, 2 * estimated_bytes)
    assert planner.estimate_required_bytes(recipe) > 2 * estimated_bytes


def test_out_of_memory_sample_reduces_micro_batch_size(estimated_bytes):
    planner = create_planner_with_sample(estimated_bytes, None)
    assert resolve_recipe(planner=planner).micro_batch_size == 1


def test_validation_rejects_oversized_recipe_with_suggestion(oversized_recipe):
    with pytest.raises(UserError, match=r"activations.*micro_batch_size=2 fits"):
        PLANNER.validate_memory(oversized_recipe)


def test_validation_accepts_oversized_recipe_that_has_run(oversized_recipe):
    planner = create_planner_with_sample(round(PLANNER.estimate_tensor_bytes(oversized_recipe)), 70 * 2**30)
    planner.validate_memory(oversized_recipe)


def test_validation_warns_when_only_the_margin_exceeds_memory(recipe, estimated_bytes, capfd):
    create_planner_with_sample(estimated_bytes // 2, estimated_bytes).validate_memory(recipe)
    assert "Warning: the run may need" in capfd.readouterr().err
