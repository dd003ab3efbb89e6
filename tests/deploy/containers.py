"""Runs what a compose file or a chart describes: in the built image, as its user, on a host of a test's network."""

import base64
import json
import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
USER = 10001


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]
    return result.stdout


@dataclass
class Container:
    image: str
    entrypoint: list | None
    arguments: list
    environment: dict = field(default_factory=dict)
    mounts: list = field(default_factory=list)
    """Each is a folder here, a path there, and whether it is read-only."""

    @property
    def variant(self):
        return self.image.rpartition(":")[2].partition("-")[2]

    @property
    def shared_bytes(self):
        return 1 << 30 if self.variant.startswith("vllm") else 64 << 20


class Image:
    def __init__(self, store, variant="cpu"):
        self._buildah = ("buildah", "--root", store / "root", "--runroot", store / "run", "--storage-driver", "vfs")
        base = self.buildah("from", "scratch").strip()
        self.buildah("add", base, ROOT / ".tools/debian", "/")
        self.buildah("commit", "--rm", base, "base")
        # The build uses whichever package sources this host's pip does.
        arguments = {"BASE": "localhost/base", "VARIANT": variant}
        arguments |= {k: os.environ[k] for k in ("PIP_INDEX_URL", "PIP_FIND_LINKS", "PIP_CERT") if k in os.environ}
        if "PIP_FIND_LINKS" in arguments:
            arguments["TORCH_CPU_INDEX"] = arguments.get("PIP_INDEX_URL", "https://pypi.org/simple")
        flags = []
        for name in ("PIP_FIND_LINKS", "PIP_CERT"):
            if os.path.exists(path := arguments.get(name, "")):
                arguments[name] = f"/mnt/{name}"
                flags.append(f"--volume={path}:/mnt/{name}:ro")
        flags += [f"--build-arg={name}={value}" for name, value in arguments.items()]
        self.buildah(
            "build", "--isolation=chroot", "--pull=never", *flags, "-f", DEPLOY / "Dockerfile", "-t", "cpu", ROOT
        )
        self.config = json.loads(self.buildah("inspect", "cpu"))["OCIv1"]["config"]
        self.name = self.buildah("from", "--pull=never", "cpu").strip()
        self.files = Path(self.buildah("mount", self.name).strip())

    def buildah(self, *arguments):
        return run(*self._buildah, *arguments)

    def command(self, container, hosts):
        """With a read-only root, its own processes and IPC, little shared memory and no capability."""
        user, group = self.config["User"].split(":")
        environment = dict(each.split("=", 1) for each in self.config["Env"]) | container.environment
        if container.variant.startswith("vllm"):
            # The tests' networks lead nowhere, and vLLM does not fall back on its cached files.
            environment["HF_HUB_OFFLINE"] = "1"
        line = ["bwrap", "--ro-bind", self.files, "/", "--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys"]
        line += [
            "--perms",
            "1777",
            "--tmpfs",
            "/tmp",
            "--perms",
            "1777",
            "--size",
            container.shared_bytes,
            "--tmpfs",
            "/dev/shm",
        ]
        line += ["--ro-bind", hosts, "/etc/hosts", "--unshare-pid", "--as-pid-1", "--unshare-ipc", "--die-with-parent"]
        for source, target, read_only in container.mounts:
            line += ["--ro-bind" if read_only else "--bind", source, target]
        line += ["--chdir", self.config["WorkingDir"], "--clearenv", "--setenv", "HOME", "/home/disagg"]
        line += [word for pair in environment.items() for word in ("--setenv", *pair)]
        line += ["--cap-add", "ALL", "setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"]
        line += ["--inh-caps=-all", "--bounding-set=-all", *(container.entrypoint or self.config["Entrypoint"])]
        return [*map(str, line), *container.arguments]


def volume(path):
    if not path.exists():
        path.mkdir(parents=True)
        os.chown(path, USER, USER)
    return path


def from_compose(service, volumes):
    mounts = [(volume(volumes / v["source"]), v["target"], v.get("read_only")) for v in service["volumes"]]
    # `config` prints a dollar sign as a compose file would write it.
    words = ([word.replace("$$", "$") for word in service.get(key) or ()] for key in ("entrypoint", "command"))
    return Container(service["image"], *words, service.get("environment", {}), mounts)


def from_pod(pod, secrets, folder, models, fields, injected):
    """As a kubelet would. `fields` are the pod's own, and `injected` the variables that controllers add."""
    (spec,), environment = pod["spec"]["containers"], dict(injected)
    for entry in spec["env"]:
        if key := entry["valueFrom"].get("secretKeyRef"):
            environment[entry["name"]] = base64.b64decode(secrets[key["name"]][key["key"]]).decode()
        else:
            environment[entry["name"]] = fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
    sources = {"models": models}
    for each in pod["spec"]["volumes"]:
        if secret := each.get("secret"):
            sources[each["name"]] = volume(folder / each["name"])
            for item in secret["items"]:
                path = sources[each["name"]] / item["path"]
                path.write_bytes(base64.b64decode(secrets[secret["secretName"]][item["key"]]))
                os.chown(path, 0, pod["spec"]["securityContext"]["fsGroup"])
                path.chmod(secret["defaultMode"])
    mounts = [
        (sources[m["name"]], m["mountPath"], m.get("readOnly")) for m in spec["volumeMounts"] if m["name"] in sources
    ]
    arguments = [re.sub(r"\$\$|\$\((\w+)\)", lambda m: environment[m[1]] if m[1] else "$", a) for a in spec["args"]]
    return Container(spec["image"], spec.get("command"), arguments, environment, mounts)
