"""The documented scripts in real containers, as an unprivileged user and with pidfd_getfd denied."""

import json
import os
import re
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import pytest
from helpers.container_engine import (
    IMAGE,
    REQUIRED_PROGRAMS,
    SITE_PACKAGES,
    STORAGE_DIRECTORY,
    TE_ARCHIVE,
    USER_ID,
    build_base_image,
    serve_engine,
    write_configuration,
)
from helpers.support import PROGRAMS, ROOT, SHARED, read_losses, read_metrics, run_process, wait_until

from laoyao.checkpoint.directory import get_checkpoint, list_checkpoints

MISSING_PROGRAMS = [name for name in REQUIRED_PROGRAMS if not shutil.which(name)]
pytestmark = [
    pytest.mark.container,
    pytest.mark.network,
    pytest.mark.root,
    pytest.mark.skipif(os.getuid() != 0, reason="building the base image needs root"),
    pytest.mark.skipif(bool(MISSING_PROGRAMS), reason=f"not installed: {', '.join(MISSING_PROGRAMS)}"),
]
SECOND_ENGINE = "docker" if shutil.which("docker", path="/usr/local/bin:/usr/bin") else "podman"
RUN_VARIABLES = {"RECIPE": "tiny", "DATA": "data", "HELDOUT": "heldout", "NPROC": 2}
LIMIT_OPTIONS = ["--ulimit", "nofile=4096", "--ulimit", "nproc=4096"]


@pytest.fixture(scope="module")
def engine_directory():
    """A temporary directory that the user can enter; pytest's is accessible only to root."""
    STORAGE_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="laoyao-", dir="/var/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture(scope="module")
def engine_variables(engine_directory):
    return write_configuration(engine_directory)


@pytest.fixture(scope="module")
def base_image(engine_variables):
    return build_base_image(engine_variables)


@pytest.fixture(scope="module")
def user(engine_directory, engine_variables, base_image):
    variables = engine_variables | {"BASE_IMAGE": base_image, "IMAGE": IMAGE}
    run_process("bash", ROOT / "scripts/build_nemo_megatron_image.sh", "--layers=false", env=variables)
    run_process("podman", "image", "prune", "--force", env=engine_variables)
    with serve_engine(engine_directory, engine_variables) as user:
        yield user


@pytest.fixture(scope="module")
def work_directory(user, input_directory):
    """The user's working directory, with shards that were tokenized in the image."""
    work_directory = user.home / "work"
    shutil.copytree(input_directory, work_directory, dirs_exist_ok=True)
    corpus_builder = SHARED.parent / "tools/make_corpus.py"
    if corpus_builder.exists():
        shutil.rmtree(work_directory / "corpus")
        with tempfile.TemporaryDirectory() as build_directory:
            run_process(sys.executable, corpus_builder, build_directory)
            shutil.move(Path(build_directory) / "corpus", work_directory)
    user.give_ownership(work_directory)
    user.run_script("run_in_container.sh", "tokenize", "corpus", "--tokenizer", "tokenizer", "--out", "data")
    return work_directory


def start_training(user, *arguments, **variables):
    """Start or resume a run in a detached container, and return the container's name."""
    output = user.run_script("resume_pretrain.sh", *arguments, **variables).stdout
    return re.search(r"Started (\S+)\. Follow", output)[1]


def wait_for_exit(user, name, expected_status):
    """Wait for the container, assert its exit status, and return its output."""
    status = int(user.run("podman", "wait", name).stdout)
    result = user.run("podman", "logs", name)
    assert status == expected_status, result.stdout + result.stderr
    return result.stdout + result.stderr


def inspect_container(user, name):
    """Return the container's state and configuration."""
    return json.loads(user.run("podman", "inspect", name).stdout)[0]


def wait_while_running(user, name, condition):
    """Poll until `condition()` is true. Fail if the container exits first."""

    def check_condition():
        if condition():
            return True
        assert inspect_container(user, name)["State"]["Running"], user.run("podman", "logs", name).stderr
        return False

    wait_until(check_condition, interval_seconds=0.5)


def run_python(user, image, *arguments, options=(), status=0):
    """Run Python in `image` as the unprivileged user."""
    user_options = ["--user", USER_ID, "--env", "USER=user", "--env", "HOME=/tmp", "--workdir", "/tmp"]
    return user.run(
        "podman", "run", "--rm", *LIMIT_OPTIONS, *user_options, *options, image, "python3", *arguments, status=status
    )


@pytest.fixture(scope="module")
def container_run(user, work_directory):
    """An uninterrupted run in a container. Docker's client starts it, if that is installed."""
    name = start_training(user, RUN_DIR="runs/uninterrupted", CONTAINER_ENGINE=SECOND_ENGINE, **RUN_VARIABLES)
    output = wait_for_exit(user, name, 0)
    assert "saving synchronously" not in output
    return work_directory / "runs/uninterrupted"


def test_base_image_denies_megatron_to_other_users(user, base_image):
    assert "megatron" in run_python(user, base_image, "-c", "import megatron.core.utils", status=1).stderr


def test_container_denies_pidfd_getfd(user):
    program = (
        "import ctypes, os\n"
        "SYS_PIDFD_OPEN, SYS_PIDFD_GETFD = 434, 438\n"
        "libc = ctypes.CDLL(None)\n"
        "pidfd = libc.syscall(SYS_PIDFD_OPEN, os.getpid(), 0)\n"
        "print(libc.syscall(SYS_PIDFD_GETFD, pidfd, 1, 0))"
    )
    assert run_python(user, IMAGE, "-c", program).stdout == "-1\n"


def test_run_saves_asynchronously_as_the_user(container_run):
    checkpoints = list_checkpoints(container_run / "checkpoints")
    assert [checkpoint.step for checkpoint in checkpoints] == [50, 100]
    assert checkpoints[0].read_run_config()["checkpoint"]["async_save"]
    assert {path.stat().st_uid for path in container_run.rglob("*")} == {USER_ID}
    versions = json.loads((container_run / "run.json").read_text())["attempts"][0]["versions"]
    assert versions["megatron-bridge"].startswith("0.5.0")


def test_stopped_and_killed_run_reproduces_the_uninterrupted_losses(user, work_directory, container_run):
    """The run directory's name has characters that a shell or a CSV parser could misinterpret."""
    run_directory = user.home / 'my "run", $(touch ran)'
    variables = {"RUN_DIR": run_directory, "HF_TOKEN": "hf_secret"}
    name = start_training(user, **RUN_VARIABLES, **variables)
    assert "running already" in user.run_script("resume_pretrain.sh", status=1, **variables).stderr
    assert "HF_TOKEN=hf_secret" in inspect_container(user, name)["Config"]["Env"]
    wait_while_running(user, name, lambda: len(read_metrics(run_directory)) >= 3)
    user.run("podman", "stop", name)
    wait_for_exit(user, name, 75)
    step_count = len(read_metrics(run_directory))
    assert step_count < 50
    assert list_checkpoints(run_directory / "checkpoints")[-1].step == step_count

    start_training(user, **variables)
    wait_while_running(user, name, lambda: get_checkpoint(run_directory / "checkpoints", 50).is_committed)
    user.run("podman", "kill", name)
    wait_for_exit(user, name, 137)

    start_training(user, **variables)
    assert "Resuming from iter_0000050" in wait_for_exit(user, name, 0)
    assert read_losses(run_directory) == read_losses(container_run)
    assert not (work_directory / "ran").exists()


def test_export_is_scored_and_served(user, work_directory, container_run):
    export = user.home / "exports/tiny"
    arguments = ["--checkpoint-dir", container_run, "--output-dir", export, "--json"]
    exported = json.loads(user.run_script("run_in_container.sh", "export", *arguments).stdout)
    assert exported["proof"]["max_logit_difference"] < 1e-4

    arguments = ["--model-dir", export, "--data", "heldout", "--json"]
    scores = json.loads(user.run_script("run_in_container.sh", "eval", *arguments).stdout)
    assert scores["overall"]["ppl"] > 1
    assert scores["overall"]["ppl"] < 2000  # the vocabulary size
    assert (work_directory / scores["out_dir"] / "summary.json").exists()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    name = f"laoyao-serve-{port}"
    user.run_script("check_laoyao_megatron_inference_ready.sh", export, PORT=port)
    user.run_script("serve_laoyao_megatron.sh", export, PORT=port)
    wait_while_running(user, name, lambda: "Serving" in user.run("podman", "logs", name).stderr)
    arguments = ["The sum of", "--max-tokens", 8, "--json"]
    assert json.loads(user.run_script("query_laoyao_megatron_server.sh", *arguments, PORT=port).stdout)["text"]
    user.run_script("stop_laoyao_megatron_server.sh", PORT=port)
    wait_for_exit(user, name, 0)


def test_check_mode_reads_argument_paths_and_writes_nothing(user, work_directory, container_run):
    mixes = user.home / "mixes"
    (mixes / "nested").mkdir(parents=True)
    unused_categories = ("english_web", "english_edu", "chinese_clean", "science", "logic", "code")
    weights = dict.fromkeys(unused_categories, 0) | {"math": 1}
    (mixes / "base.toml").write_text("".join(f"categories.{name} = {weight}\n" for name, weight in weights.items()))
    (mixes / "nested/anneal.toml").write_text('extends = "../base.toml"\n')
    arguments = ["mix=../mixes/nested/anneal.toml", "--init-from", "runs/uninterrupted", "--json"]
    result = user.run_script(
        "resume_pretrain.sh", *arguments, CHECK=1, RUN_DIR=user.home / "runs/annealed", **RUN_VARIABLES
    )
    assert json.loads(result.stdout)["data"]["categories"]["math"]["share"] == 1
    assert not (user.home / "runs").exists()


def test_root_owned_run_directory_fails_with_chown_command(user, work_directory):
    (work_directory / "root-run").mkdir()
    for check in (0, 1):
        result = user.run_script("resume_pretrain.sh", CHECK=check, RUN_DIR="root-run", status=1, **RUN_VARIABLES)
        assert f"sudo chown -R {USER_ID}:{USER_ID} {work_directory}/root-run" in result.stderr


def test_foreign_container_with_the_same_name_is_not_removed(user, work_directory):
    user.run("podman", "run", "--name", "pretrain", *LIMIT_OPTIONS, IMAGE, "true")
    result = user.run_script("resume_pretrain.sh", CONTAINER_NAME="pretrain", status=1, **RUN_VARIABLES)
    assert "podman rename pretrain pretrain-old" in result.stderr


def test_doctor_passes_and_caches_its_result_on_the_host(user, work_directory):
    result = user.run_script("doctor.sh", "--json", RECIPE="tiny", DATA="data", NPROC=2)
    findings = json.loads(result.stdout)
    checks = ("data", "training", "saving", "resuming", "export", "layers")
    assert {name: findings[name]["state"] for name in checks} == dict.fromkeys(checks, "ok")
    assert "asynchronously" in findings["saving"]["detail"]
    assert len(list((user.home / ".cache/laoyao/preflight").glob("*.json"))) == 1


@pytest.mark.skipif(not TE_ARCHIVE.exists(), reason="Transformer Engine's torch extension is in the shared directory")
@pytest.mark.parametrize("has_apex_extension", [True, False])
def test_layer_spec_builds_with_transformer_engine(has_apex_extension, user):
    program = shutil.copy(PROGRAMS / "te_layer_spec.py", user.home)
    options = ["--volume", f"{program}:{program}:ro"]
    if not has_apex_extension:
        (user.home / "missing.py").write_text("raise ImportError")
        options += ["--volume", f"{user.home}/missing.py:{SITE_PACKAGES}/fused_weight_gradient_mlp_cuda.py:ro"]
    output = run_python(user, IMAGE, program, options=options).stdout
    assert json.loads(output.splitlines()[-1]) == {
        "triton_attention_bases": ["TritonCoreAttentionMixin", "TEDotProductAttention"],
        "core_attention": "TEDotProductAttention",
        "moe_layers": [2, 4, 6, 8, 10],
        "gradient_accumulation_fusion": has_apex_extension,
        "stock_final_norm": "WrappedTorchNorm",
        "imports_model_families": False,  # they fail to import with transformers releases after the image's
    }


def test_fp8_state_of_grouped_experts_is_saved_only_with_the_workaround(user):
    program = shutil.copy(PROGRAMS / "te_fp8_state.py", user.home)
    options = ["--volume", f"{program}:{program}:ro"]
    assert run_python(user, IMAGE, program, options=options).stdout.splitlines()[-1] == "[0, 0, 0]"

    options += ["--env", "LAOYAO_WITHOUT_WORKAROUND=accept_empty_fp8_state"]
    stderr = run_python(user, IMAGE, program, options=options, status=1).stderr
    assert "in _split_extra_state" in stderr
    assert "'NoneType' object is not subscriptable" in stderr
