"""The schema of a cluster file: the launcher, and the resources that each pipeline stage requests."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from laoyao.config.schema import CaseInsensitive, Schema, locate_config, read_config

# These are written into job scripts, so the patterns exclude line breaks.
Identifier = Annotated[str, Field(pattern=r"^[\w.,:@+-]*$")]
SbatchOption = Annotated[str, Field(pattern=r"^-[^\n\r]+$")]

STAGES = ("download", "tokenize", "train", "export", "eval")
MODAL_MAX_MINUTES = 24 * 60


class Resources(Schema):
    """The resources that the jobs of one stage request."""

    minutes: PositiveInt = 240
    """Time limit of one attempt of the job."""
    nodes: PositiveInt = 1
    """Number of nodes. Only `train` can use more than one, and only on SLURM."""
    gpus: NonNegativeInt = 0
    """GPUs per node."""
    cpus: PositiveInt = 8
    """CPUs per node."""
    memory_gb: NonNegativeInt = 0
    """Memory per node, in GB. 0 uses the cluster's default."""
    tasks: Annotated[int, Field(gt=0, le=1000)] = 1
    """Number of parallel jobs. Only `tokenize` can use more than one."""
    partition: Identifier = ""
    """SLURM partition for this stage. It overrides the top-level `partition`."""
    options: tuple[SbatchOption, ...] = ()
    """Additional `#SBATCH` options, such as `--constraint=h200`."""


class Cluster(Schema):
    """Where and how the jobs of a pipeline run."""

    launcher: Annotated[Literal["slurm", "modal", "local"], CaseInsensitive] = "slurm"
    """`slurm`, `modal` or `local`. Where `sbatch` is not installed, `slurm` runs the jobs in the foreground."""
    data_root: Path = Path()
    """Parent directory of the corpora, the shards and `runs/`, relative to the working directory at submission. On
    Modal it mirrors the Volume."""
    account: Identifier = ""
    """SLURM account."""
    partition: Identifier = ""
    """SLURM partition."""
    setup: tuple[str, ...] = ()
    """Bash commands that run before each job, such as `module load`."""
    container: Annotated[Literal["none", "pyxis", "apptainer"], CaseInsensitive] = "none"
    """Container runtime for `image` on SLURM: `none`, `pyxis` or `apptainer`."""
    image: str = ""
    """Container image built from `docker/nemo`. On Modal, an empty value builds it from the checkout."""
    mounts: tuple[Path, ...] = ()
    """Directories to mount in the container, in addition to those in the command's arguments."""
    python: str = ""
    """Python interpreter of the jobs. An empty value selects the submitting interpreter, or `python3` in an image."""
    warning_seconds: Annotated[int, Field(gt=0, le=65535)] = 600
    """How long before its time limit a job is signalled to save. It must cover one step and one checkpoint save."""
    max_requeues: NonNegativeInt = 200
    """Maximum number of times that one job is requeued."""
    least_seconds: NonNegativeInt = 300
    """Minimum run time for a requeue: a job that stops by itself sooner is not requeued."""
    volume: Identifier = "laoyao"
    """Name of the Modal Volume that stores data, caches and runs."""
    gpu_types: Annotated[tuple[Identifier, ...], Field(min_length=1)] = ("H200", "H100")
    """GPU types in order of preference. Modal allocates the first that is available."""
    secrets: tuple[Identifier, ...] = ()
    """Names of the Modal Secrets that provide `HF_TOKEN` or `WANDB_API_KEY`."""

    download: Resources = Resources()
    tokenize: Resources = Resources()
    train: Resources = Resources()
    export: Resources = Resources()
    eval: Resources = Resources()

    @model_validator(mode="after")
    def _validate_cluster(self) -> Self:
        if self.container != "none" and not self.image:
            raise ValueError(f"container={self.container} needs an image, but image is empty")
        if self.container != "none" and self.launcher != "slurm":
            raise ValueError(f"container={self.container} needs launcher=slurm, but launcher={self.launcher}")
        for stage in STAGES:
            self._validate_resources(stage)
        return self

    def _validate_resources(self, stage: str) -> None:
        resources = self.get_resources(stage)
        supports_multiple_nodes = stage == "train" and self.launcher == "slurm"
        if resources.nodes > 1 and not supports_multiple_nodes:
            raise ValueError(f"{stage}.nodes={resources.nodes} must be 1: only train on SLURM can use several nodes")
        if resources.tasks > 1 and stage != "tokenize":
            raise ValueError(f"{stage}.tasks={resources.tasks} must be 1: only tokenize can run as several jobs")
        if resources.minutes > MODAL_MAX_MINUTES and self.launcher == "modal":
            raise ValueError(
                f"{stage}.minutes={resources.minutes} must be reduced: Modal allows {MODAL_MAX_MINUTES}, "
                "and a longer job continues in a new attempt"
            )
        if 60 * resources.minutes < 2 * self.warning_seconds:
            raise ValueError(
                f"{stage}.minutes={resources.minutes} must be at least twice warning_seconds={self.warning_seconds}"
            )

    def get_resources(self, stage: str) -> Resources:
        """Return the resources of `stage`, one of `STAGES`."""
        return getattr(self, stage)


def load_cluster(name: str) -> Cluster:
    """Load a shipped cluster or a TOML file, and make its `data_root` absolute."""
    cluster = Cluster.from_dict(read_config("cluster", name), locate_config("cluster", name))
    return cluster.with_values({"data_root": cluster.data_root.expanduser().resolve()})
