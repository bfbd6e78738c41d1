"""Run `laoyao` commands as jobs: locally, on SLURM or on Modal. Every launcher runs the same job script."""

import shutil

from laoyao.config.cluster import Cluster
from laoyao.launch.base import Launcher
from laoyao.launch.local import LocalLauncher
from laoyao.launch.slurm import SlurmLauncher
from laoyao.utils import dependencies
from laoyao.utils.logging import logger


def create_launcher(cluster: Cluster) -> Launcher:
    """Create the launcher that `cluster` names. Without `sbatch`, SLURM falls back to the local launcher."""
    if cluster.launcher == "modal":
        dependencies.require_modules("modal", extra="modal")
        from laoyao.launch.modal import ModalLauncher

        return ModalLauncher(cluster)
    if cluster.launcher == "slurm":
        if shutil.which("sbatch"):
            return SlurmLauncher(cluster)
        logger.info("sbatch is not on PATH, so jobs run in the foreground")
    return LocalLauncher(cluster)
