"""A private Podman service that substitutes for Docker's daemon: it runs as root, and its client is unprivileged."""

import hashlib
import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from helpers.support import PROCESS_TIMEOUT_SECONDS, ROOT, SHARED, run_process, wait_until

REQUIRED_PROGRAMS = ("podman", "runc", "catatonit", "debootstrap", "micromamba")
# This persists between test runs, because the base image takes minutes to build.
STORAGE_DIRECTORY = Path("/var/tmp/laoyao-container-tests")
TE_ARCHIVE = SHARED / "transformer-engine-2.16.1-sm90.tar.xz"
IMAGE = "localhost/laoyao:test"
USER_ID = 1234
SITE_PACKAGES = "/opt/venv/lib/python3.12/site-packages"
BASE_IMAGE_VARIABLES = {
    "PATH": "/opt/venv/bin:/usr/sbin:/usr/bin",
    "CUDNN_HOME": f"{SITE_PACKAGES}/nvidia/cudnn",
    "LD_LIBRARY_PATH": f"{SITE_PACKAGES}/nvidia/cu13/lib:{SITE_PACKAGES}/nvidia/cudnn/lib",
    "PIP_CERT": "/etc/ssl/certs/ca-certificates.crt",
}


def write_configuration(directory):
    """Configure private image storage and a seccomp profile that denies pidfd_getfd. Return Podman's variables."""
    profile = json.loads(Path("/usr/share/containers/seccomp.json").read_text())
    for rule in profile["syscalls"]:
        rule["names"] = [name for name in rule["names"] if name != "pidfd_getfd"]
    profile["syscalls"].append({"names": ["pidfd_getfd"], "action": "SCMP_ACT_ERRNO", "errnoRet": 1})
    (directory / "seccomp.json").write_text(json.dumps(profile))
    (directory / "containers.conf").write_text(
        f'[containers]\nseccomp_profile = "{directory}/seccomp.json"\nnetns = "host"\nlog_driver = "k8s-file"\n'
        '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n'
        f'tmp_dir = "{STORAGE_DIRECTORY}/tmp"\n'
    )
    (directory / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{STORAGE_DIRECTORY}/graph"\nrunroot = "{STORAGE_DIRECTORY}/run"\n'
    )
    return {
        "CONTAINERS_CONF": str(directory / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(directory / "storage.conf"),
        "CONTAINER_ENGINE": "podman",
        "BUILDAH_ISOLATION": "chroot",
    }


def build_base_image(variables):
    """Return the name of the image that substitutes for the NeMo image, and build it unless it is cached."""
    source_directory = ROOT / "tests/container/base_image"
    archives = [TE_ARCHIVE] if TE_ARCHIVE.exists() else []
    inputs = [path.read_bytes() for path in (*sorted(source_directory.rglob("*")), *archives) if path.is_file()]
    name = f"localhost/nemo-stand-in:{hashlib.sha256(b''.join(inputs)).hexdigest()[:12]}"
    if run_process("podman", "image", "exists", name, env=variables, status=None).returncode == 0:
        return name
    run_process("podman", "rmi", "--all", "--force", env=variables)
    build_directory = STORAGE_DIRECTORY / "build"
    shutil.rmtree(build_directory, ignore_errors=True)
    build_directory.mkdir()
    rootfs_directory = build_directory / "rootfs"
    rootfs_archive = build_directory / "rootfs.tar"
    subprocess.run(["bash", source_directory / "build.sh", rootfs_directory, *archives], check=True)
    variable_options = [f"--change=ENV={key}={value}" for key, value in BASE_IMAGE_VARIABLES.items()]
    run_process("tar", "--create", "--file", rootfs_archive, "--directory", rootfs_directory, ".")
    run_process("podman", "import", *variable_options, rootfs_archive, name, env=variables)
    shutil.rmtree(build_directory)
    return name


@dataclass(frozen=True)
class User:
    """Runs programs as an unprivileged user, whose home directory contains a copy of the scripts."""

    home: Path
    socket: Path

    def run(self, *command, status=0, **variables):
        """Run `command` in `home/work`, and assert that its exit status is `status` unless that is None."""
        environment = {
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "HOME": self.home,
            "CONTAINER_HOST": f"unix://{self.socket}",
            "DOCKER_HOST": f"unix://{self.socket}",
            "CONTAINER_ENGINE": "podman",
            "IMAGE": IMAGE,
            "USE_DOCKER": 1,
            "GPUS": "none",
        }
        result = subprocess.run(
            list(map(str, command)),
            env={name: str(value) for name, value in (environment | variables).items()},
            cwd=self.home / "work",
            user=USER_ID,
            group=USER_ID,
            extra_groups=[],
            capture_output=True,
            text=True,
            timeout=PROCESS_TIMEOUT_SECONDS,
        )
        if status is not None:
            assert result.returncode == status, result.stdout + result.stderr
        return result

    def run_script(self, name, *arguments, **options):
        """Run the user's copy of the script `name`."""
        return self.run("bash", self.home / "scripts" / name, *arguments, **options)

    def give_ownership(self, path):
        """Make the user the owner of `path`, recursively, and return `path`."""
        run_process("chown", "-R", f"{USER_ID}:{USER_ID}", path)
        return path


@contextmanager
def serve_engine(directory, variables):
    """Yield a `User` whose `podman` and `docker` clients connect to the service."""
    user = User(directory / "home", directory / "engine.sock")
    (user.home / "work").mkdir(parents=True)
    shutil.copytree(ROOT / "scripts", user.home / "scripts")
    user.give_ownership(user.home)
    command = ["podman", "system", "service", "--time", "0", f"unix://{user.socket}"]
    service = subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.DEVNULL)
    try:
        wait_until(user.socket.exists, service)
        user.give_ownership(user.socket)
        yield user
    finally:
        run_process("podman", "rm", "--all", "--force", "--time", "0", env=variables, status=None)
        service.terminate()
        service.wait()
