"""What one training step communicates and waits for, and that 2 ranks compute what 1 does, for each backend."""

import json

import pytest
from helpers.support import OLDEST, PROGRAMS, read_metrics, run_torchrun
from helpers.triton_recipe import INTERPRETER, TRITON_OVERRIDES, write_small_data

REDUCTION_MODULE = "laoyao.bridge.callbacks.reduction"
# The load-balancing loss depends on how a batch is split, so its weight is negligible here.
COMMON_OVERRIDES = [*TRITON_OVERRIDES, "model.aux_loss=1e-12", "micro_batch_size=1"]
BACKENDS = {
    "torch": [],
    "unfused torch": ["fused_layers=false"],
    "stock": ["layers=stock", "chunked_loss=false"],
    "triton": ["own_kernels=true"],
}


@pytest.fixture(scope="module")
def trace_run(build_once, tmp_path_factory):
    """A function that trains three steps once for each name, and returns the metrics and the last step's events."""
    data_directory = write_small_data(tmp_path_factory.mktemp("data"))

    def train_and_read(name, rank_count, overrides, environment=None):
        def train(directory):
            arguments = [directory, data_directory, *COMMON_OVERRIDES, *overrides]
            run_torchrun(rank_count, [PROGRAMS / "trace_step.py"], *arguments, env=INTERPRETER | (environment or {}))

        run_directory = build_once(f"trace {name}", train)
        return read_metrics(run_directory), json.loads((run_directory / "events.json").read_text())

    return train_and_read


def list_indices(events, name):
    return [index for index, (_, event_name, _) in enumerate(events) if event_name.startswith(name)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_ranks_match_one(backend, trace_run):
    # Each backend draws its initial weights in another order, but the Triton and torch layers share their modules.
    reference_backend = "stock" if backend == "stock" else "torch"
    expected_rows, _ = trace_run(f"{reference_backend} on one rank", 1, BACKENDS[reference_backend])
    actual_rows, _ = trace_run(backend, 2, BACKENDS[backend])
    assert len(actual_rows) == 3
    for key in ("loss", "grad_norm", "z_loss"):
        assert [row[key] for row in actual_rows] == pytest.approx([row[key] for row in expected_rows], rel=2e-4), key


@pytest.mark.parametrize(("name", "environment"), [("torch", None), ("oldest", OLDEST)])
def test_laoyao_adds_one_collective_and_one_host_read(name, environment, trace_run):
    _, events = trace_run(name, 2, [], environment)
    collectives = [event for event in events if event[0] == "collective" and event[2].startswith("laoyao")]
    host_reads = [event for event in events if event[0] == "host read" and ".callbacks." in event[2]]
    assert collectives == [["collective", "all_reduce", REDUCTION_MODULE]]
    assert host_reads == [["host read", "tolist", REDUCTION_MODULE]]

    # Megatron waits for the device in between, so the read finds the result complete.
    events_in_between = events[events.index(collectives[0]) : events.index(host_reads[0])]
    assert list_indices(events_in_between, "step_with_ready_grads")
    assert any(kind == "host read" and module.startswith("megatron") for kind, _, module in events_in_between)


def test_gradient_reduction_overlaps_the_kernels_that_write_to_main_grad(trace_run):
    _, events = trace_run("triton", 2, BACKENDS["triton"])
    weight_gradient_indices = list_indices(events, "accumulate_weight_gradient")
    reduction_indices = list_indices(events, "reduce_scatter")
    assert len(weight_gradient_indices) == 8  # two projections in two layers, for two micro-batches
    assert min(reduction_indices) > weight_gradient_indices[3]  # not before the last micro-batch
    assert min(reduction_indices) < max(weight_gradient_indices)
    assert max(reduction_indices) < min(list_indices(events, "finish_grad_sync"))


def test_fp8_quantizes_each_weight_once_in_a_step(trace_run):
    rows, events = trace_run("fp8", 2, ["precision=fp8"])
    expected_rows, _ = trace_run("fp8 on one rank", 1, ["precision=fp8"])
    assert len(list_indices(events, "_quantize_and_transpose")) == 8  # four projections in two layers
    assert [row["loss"] for row in rows] == pytest.approx([row["loss"] for row in expected_rows], rel=2e-3)
