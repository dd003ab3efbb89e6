"""A real API server takes the chart. No pod runs there, so the pods that it has stored are run here."""

import base64
import json
import os
import secrets
import subprocess

import pytest
import yaml

from tests.deploy.containers import DEPLOY, from_pod, run
from tests.integration.cluster import START_SECONDS, Cluster, Http, free_port
from tests.transceiver.rig import eventually

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(1800)]

CHART = DEPLOY / "helm/disagg"
INDEX = "leaderworkerset.sigs.k8s.io/worker-index"
EVERYTHING = {
    "model": {"volume": {"persistentVolumeClaim": {"claimName": "m"}}, "tokenSecret": {"name": "hf"}},
    "context": {"gpus": 2, "layout": "tp=2", "replicas": 3, "nodeSelector": {"a": "b"}, "env": [{"name": "A"}]},
    "generation": {"gpus": 4, "layout": "tp=8", "hosts": 2, "resources": {"limits": {"memory": "64Gi"}}},
    "rdma": {"resource": "rdma/shared"},
    "requireTransport": "rdma",
    "ipv6": True,
    "networkPolicy": {"clients": [{"namespaceSelector": {}}]},
    "serviceMonitor": {"enabled": True},
}
MODES = {
    "separate": {"generation": {"settings": {"max-batch-size": 4, "reuse": False, "pool_size": "512MiB"}}},
    "paired": {"mode": "paired", "generation": {"layout": "pp=2"}},
    "spanning": {"context": {"layout": "pp=2", "hosts": 2}},
    "vllm": {"engine": "vllm", "context": {"layout": "pp=2", "settings": {"max-model-len": 1024}}},
    "everything": EVERYTHING,
}


def definition(group, kind):
    """It stands in for another project's resource, and accepts any fields."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": f"{kind.lower()}s"}}
    spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    metadata = {"name": f"{kind.lower()}s.{group}"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": metadata,
        "spec": spec,
    }


class Kubernetes:
    def __init__(self, folder, port, token):
        self.folder, self.env = folder, os.environ | {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
        config = {"clusters": [{"name": "a", "cluster": server}], "users": [{"name": "a", "user": {"token": token}}]}
        config |= {"contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}], "current-context": "a"}
        (folder / "config").write_text(json.dumps(config))

    def apply(self, text, *flags):
        return run("kubectl", "apply", "--validate=strict", *flags, "-f", "-", input=text, env=self.env)

    def helm(self, verb, release, values, *flags):
        values = json.dumps(values | {"image": {"repository": "disagg"}})
        return run("helm", *verb.split(), release, CHART, "-f", "-", *flags, input=values, env=self.env)

    def objects(self, release, kinds):
        command = ("kubectl", "get", kinds, "-l", f"app.kubernetes.io/instance={release}", "-o", "json")
        return json.loads(run(*command, env=self.env))["items"]

    def secrets(self, release):
        return {each["metadata"]["name"]: each["data"] for each in self.objects(release, "secrets")}

    def pods(self, release):
        """Each template, and how many pods make one worker."""
        specs = [each["spec"] for each in self.objects(release, "deployments,leaderworkersets")]
        groups = [spec.get("leaderWorkerTemplate") or {"workerTemplate": spec["template"], "size": 1} for spec in specs]
        return [(group["workerTemplate"], group["size"]) for group in groups]


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    (clients, peers), port = (f"http://127.0.0.1:{free_port()}" for _ in range(2)), free_port()
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "key", 2048)
    etcd = {"data-dir": folder / "etcd", "listen-client-urls": clients, "advertise-client-urls": clients}
    etcd |= {"listen-peer-urls": peers}
    server = {
        "etcd-servers": clients,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "cert-dir": folder,
    }
    server |= {"secure-port": port, "endpoint-reconciler-type": "none", "token-auth-file": folder / "tokens"}
    server |= {"service-account-issuer": "https://localhost", "service-account-key-file": folder / "key"}
    server |= {"service-account-signing-key-file": folder / "key"}
    with Cluster(folder) as programs:
        for program, flags in (("etcd", etcd), ("kube-apiserver", server)):
            programs.start(*(f"--{name}={value}" for name, value in flags.items()), program=[program])
        api, ask = Kubernetes(folder, port, token), ("kubectl", "get", "--raw=/readyz")
        eventually(lambda: not subprocess.run(ask, env=api.env, capture_output=True).returncode, 60, pause=0.5)
        for group, kind in (
            ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"),
            ("monitoring.coreos.com", "ServiceMonitor"),
        ):
            api.apply(json.dumps(definition(group, kind)))
        run("kubectl", "wait", "--for=condition=Established", "crd", "--all", env=api.env)
        run("kubectl", "label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted", env=api.env)
        api.apply(json.dumps({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}))
        yield api


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_installs_and_upgrades_with_its_secret_unchanged(kubernetes, mode):
    release = f"{mode}-with-a-name-as-long-as-helm-allows-one-to-be"[:53].rstrip("-")
    kubernetes.apply(kubernetes.helm("template", release, MODES[mode]), "--dry-run=server")
    kubernetes.helm("install", release, MODES[mode])
    before = kubernetes.secrets(release)
    kubernetes.helm("upgrade", release, MODES[mode], "--set", "drainSeconds=7")
    assert kubernetes.secrets(release) == before and len(set(*[data.values() for data in before.values()])) == 3
    # Each template must make a pod that the strictest security standard admits.
    for pod, _ in kubernetes.pods(release):
        assert {"--drain-timeout=7", "--shutdown-timeout=7"} & set(pod["spec"]["containers"][0]["args"])
        whole = pod | {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": "trial"}}
        kubernetes.apply(json.dumps(whole), "--dry-run=server")


def test_a_secret_in_rotation_survives_an_upgrade(kubernetes):
    kubernetes.helm("install", "rotation", {})
    patch = json.dumps({"stringData": {"cluster": "the secret of old\nthe secret that is new"}})
    run("kubectl", "patch", "secret", "rotation-disagg", "-p", patch, env=kubernetes.env)
    kubernetes.helm("upgrade", "rotation", {"drainSeconds": 1})
    assert base64.b64decode(kubernetes.secrets("rotation")["rotation-disagg"]["cluster"]).count(b"\n") == 1


def test_wrong_values_are_refused_and_text_stays_text(kubernetes):
    wrong = [{"contex": {}}, {"context": {"replica": 2}}, {"context": {"layout": "two"}}, {"mode": "both"}]
    wrong += [{"router": {"settings": {"port": 1}}}, {"mode": "paired", "generation": {"replicas": 3}}]
    wrong += [{"context": {"hosts": 2}}, {"context": {"gpus": 1}}, {"paired": {"gpus": 1}}]
    for values in wrong:
        with pytest.raises(AssertionError, match=r"schema|no effect|must divide|only one role"):
            kubernetes.helm("template", "wrong", values)
    name = 'a: b\' "$(POD_IP)"\n- --no-api-key'
    documents = yaml.safe_load_all(kubernetes.helm("template", "text", {"model": {"servedName": name}}))
    (router,) = (d for d in documents if d["kind"] == "Deployment" and d["metadata"]["name"].endswith("router"))
    assert (
        f"--served-model-name={name.replace('$', '$$')}" in router["spec"]["template"]["spec"]["containers"][0]["args"]
    )


@pytest.mark.parametrize(
    ("mode", "route"), [("separate", "ucx"), ("paired", "direct"), ("spanning", "ucx"), ("vllm", "ucx")]
)
def test_its_pods_pass_their_probes_and_answer_a_request(kubernetes, site, models, check_answer, mode, route):
    kubernetes.helm("install", mode, MODES[mode])
    services, stored, pods = kubernetes.objects(mode, "services"), kubernetes.secrets(mode), []
    for template, size in kubernetes.pods(mode):
        group = [site.network.host() for _ in range(size)]
        site.name(group[0], leader := f"leader-{len(pods)}")
        for index, host in enumerate(group):
            labels = template["metadata"]["labels"] | {INDEX: str(index)}
            fields = {"status.podIP": host.ip, f"metadata.labels['{INDEX}']": str(index)}
            container = from_pod(
                template, stored, site.folder / host.name, models, fields, {"LWS_LEADER_ADDRESS": leader}
            )
            (spec,) = template["spec"]["containers"]
            ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
            for service in (each for each in services if each["spec"]["selector"].items() <= labels.items()):
                site.name(host, service["metadata"]["name"])
                if service["spec"]["clusterIP"] != "None":
                    url = f"http://{host.ip}:{ports[service['spec']['ports'][0]['targetPort']]}"
            probes = [spec[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
            pods.append(
                (site.launch(host, container), [(f"http://{host.ip}:{ports[p['port']]}", p["path"]) for p in probes])
            )

    def passing():
        assert not [pod.log.read_text() for pod, _ in pods if pod.process.poll() is not None]
        try:
            return all(Http(url).open(path, timeout=5).status == 200 for _, probes in pods for url, path in probes)
        except OSError:
            return False

    with site.network.host().entered():
        eventually(passing, 3 * START_SECONDS, pause=1)
        (data,) = stored.values()
        assert check_answer(Http(url, base64.b64decode(data["api-key"]).decode()))["route"] == route
    assert site.terminate(pods[0][0]) == 0
