"""Render a job as an sbatch script.

Free-form user input appears only in the script's body, shell-quoted, and never in an #SBATCH line.
"""

import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

import jinja2

from laoyao.config.cluster import Cluster
from laoyao.errors import UserError
from laoyao.launch.events import EventType
from laoyao.launch.job import ClusterJob
from laoyao.run.exit_codes import EXIT_UNFINISHED

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_templates.filters["quote"] = lambda argument: shlex.quote(str(argument))


def render_script(
    job: ClusterJob, cluster: Cluster, get_remote_path: Callable[[Path], Path], *, in_container: bool
) -> str:
    """Return the script of `job`. `get_remote_path` translates a local path to the path that the job accesses."""
    # A SLURM cluster file always gives a script that sbatch accepts, even on a machine that runs it in the foreground.
    targets_slurm = cluster.launcher == "slurm"
    return _templates.get_template("job.sbatch.jinja").render(
        job=job,
        cluster=cluster,
        targets_slurm=targets_slurm,
        sbatch_options=_build_sbatch_options(job, cluster) if targets_slurm else [],
        command_lines=_build_command_lines(job, cluster, get_remote_path, in_container=in_container),
        srun_command=_build_srun_command(job, cluster),
        events_path=get_remote_path(job.events_path),
        stop_file=get_remote_path(job.stop_file) if job.stop_file else None,
        EventType=EventType,
        EXIT_UNFINISHED=EXIT_UNFINISHED,
    )


def _build_sbatch_options(job: ClusterJob, cluster: Cluster) -> list[str]:
    resources = cluster.get_resources(job.stage)
    options = {
        "job-name": re.sub(r"[^\w.-]+", "-", f"{job.run_path.name}-{job.name}"),
        "account": cluster.account,
        "partition": resources.partition or cluster.partition,
        "array": f"1-{resources.tasks}" if resources.tasks > 1 else None,
        "nodes": resources.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": resources.cpus,
        "gpus-per-node": resources.gpus,
        "mem": f"{resources.memory_gb}G" if resources.memory_gb else None,
        "time": resources.minutes,
        "signal": f"B:USR1@{cluster.warning_seconds}",
        "output": job.log_path.name,
        "open-mode": "append",
    }
    formatted_options = [f"--{name}={value}" for name, value in options.items() if value]
    return [*formatted_options, "--requeue", *resources.options]


def _build_command_lines(
    job: ClusterJob, cluster: Cluster, get_remote_path: Callable[[Path], Path], *, in_container: bool
) -> list[list[str]]:
    """Return the job's command, split into script lines so that each option shares a line with its value."""
    lines = []
    if cluster.container == "apptainer":
        gpu_options = ["--nv"] if cluster.get_resources(job.stage).gpus else []
        lines.append(["apptainer", "exec", *gpu_options, "--bind", _format_mounts(job, cluster), cluster.image])
    default_python = "python3" if in_container else sys.executable
    lines.append([cluster.python or default_python, "-P", "-m", "laoyao"])
    for argument in job.arguments:
        if str(argument).startswith("--"):
            lines.append([])
        if isinstance(argument, Path):
            argument = get_remote_path(argument)
        lines[-1].append(str(argument))
    return lines


def _build_srun_command(job: ClusterJob, cluster: Cluster) -> list[str]:
    resources = cluster.get_resources(job.stage)
    command = ["srun", f"--cpus-per-task={resources.cpus}", "--wait=600"]
    if cluster.container == "pyxis":
        command += [f"--container-image={cluster.image}", f"--container-mounts={_format_mounts(job, cluster)}"]
    return command


def _format_mounts(job: ClusterJob, cluster: Cluster) -> str:
    """Return the bind mounts as `source:target,...`. Every path is mounted at the same path in the container."""
    argument_paths = [argument for argument in job.arguments if isinstance(argument, Path)]
    paths = {cluster.data_root, job.run_path, *cluster.mounts, *argument_paths}
    outermost_paths = sorted(str(path) for path in paths if paths.isdisjoint(path.parents))
    for path in outermost_paths:
        if "," in path or ":" in path:
            raise UserError(
                f"container={cluster.container} cannot mount '{path}'; use a path without a comma or a colon"
            )
    return ",".join(f"{path}:{path}" for path in outermost_paths)
