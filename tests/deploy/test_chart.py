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
PROMETHEUS = {
    "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}},
    "podSelector": {"matchLabels": {"app.kubernetes.io/name": "prometheus"}},
}
VLLM_ON_GPUS = {
    "engine": "vllm",
    "context": {"gpus": 2, "layout": "pp=2"},
    "generation": {"gpus": 1, "settings": {"gpu-memory-utilization": 0.8}},
    "networkPolicy": {"scrapers": [PROMETHEUS]},
    "serviceMonitor": {"enabled": True, "vllm": True},
}
MODES = {
    "separate": {"generation": {"settings": {"max-batch-size": 4, "reuse": False, "pool_size": "512MiB"}}},
    "paired": {"mode": "paired", "generation": {"layout": "pp=2"}},
    "spanning": {"context": {"layout": "pp=2", "hosts": 2}},
    "vllm": {"engine": "vllm", "context": {"layout": "pp=2", "settings": {"max-model-len": 1024}}},
    "vllm-on-gpus": VLLM_ON_GPUS,
    "everything": EVERYTHING,
}


def rendered(values, kind):
    """The objects of one kind, by what their names add to the release's. This needs no API server."""
    command = ("helm", "template", "disagg", CHART, "--set", "image.repository=disagg", "-f", "-")
    documents = yaml.safe_load_all(run(*command, input=json.dumps(values)))
    return {d["metadata"]["name"].removeprefix("disagg").lstrip("-"): d for d in documents if d["kind"] == kind}


def containers(values):
    deployments = rendered(values, "Deployment")
    return {name: each["spec"]["template"]["spec"]["containers"][0] for name, each in deployments.items()}


def flag_names(container):
    return {argument.partition("=")[0] for argument in container["args"]}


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


def test_vllm_on_gpus_has_one_image_and_none_of_the_cpu_flags():
    cpu, gpu = containers(MODES["vllm"] | {"context": {"layout": "pp=2"}}), containers(VLLM_ON_GPUS)
    assert {each["image"] for each in gpu.values()} == {"disagg:0.1.0-vllm-cuda"}
    assert (cpu["router"]["image"], cpu["context"]["image"]) == ("disagg:0.1.0-cpu", "disagg:0.1.0-vllm")
    limits = {name: each["resources"]["limits"] for name, each in gpu.items()}
    assert limits == {"router": {}, "context": {"nvidia.com/gpu": 2}, "generation": {"nvidia.com/gpu": 1}}
    cpu_only = {"--dtype", "--compilation-config", "--kv-cache-memory-bytes", "--gpu-memory-utilization"}
    assert flag_names(cpu["context"]) ^ flag_names(gpu["context"]) == cpu_only
    assert "--gpu-memory-utilization=0.8" in gpu["generation"]["args"]
    tagged = containers(VLLM_ON_GPUS | {"image": {"tag": "small", "vllmTag": "large"}})
    assert (tagged["router"]["image"], tagged["context"]["image"]) == ("disagg:small", "disagg:large")


def test_the_monitor_selects_the_port_on_which_vllm_serves():
    monitor = rendered(VLLM_ON_GPUS, "ServiceMonitor")["vllm"]["spec"]
    (endpoint,), (expression,) = monitor["endpoints"], monitor["selector"]["matchExpressions"]
    services, servers = rendered(VLLM_ON_GPUS, "Service"), containers(VLLM_ON_GPUS)
    for role in ("context", "generation"):
        labels, (port,) = services[role]["metadata"]["labels"], services[role]["spec"]["ports"]
        assert monitor["selector"]["matchLabels"].items() <= labels.items()
        assert labels[expression["key"]] in expression["values"]
        assert port["name"] == endpoint["port"] and f"--port={port['port']}" in servers[role]["args"]
    assert "authorization" not in endpoint


def test_only_named_scrapers_reach_vllm_and_only_on_its_api_port():
    def rules(engine, policy, **values):
        return rendered({"engine": engine, "networkPolicy": values}, "NetworkPolicy")[policy]["spec"]["ingress"]

    closed = rules("vllm", "workers")
    assert all(list(peer) == ["podSelector"] for rule in closed for peer in rule["from"])
    # An upgrade that reuses older values has no `scrapers` at all.
    assert rules("vllm", "workers", scrapers=None) == rules("disagg", "workers", scrapers=[PROMETHEUS]) == closed
    opened = {"from": [PROMETHEUS], "ports": [{"port": 9000}]}
    assert rules("vllm", "workers", scrapers=[PROMETHEUS]) == [*closed, opened]
    client = {"podSelector": {}}
    assert rules("vllm", "", scrapers=[PROMETHEUS], clients=[client])[0]["from"] == [client, PROMETHEUS]
    assert "from" not in rules("vllm", "", scrapers=[PROMETHEUS])[0]


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ({"generation": {"gpus": 0}}, "give both GPUs, or neither"),
        ({"generation": {"gpus": 2, "layout": "tp=2,pp=2"}}, "raise generation.gpus to 4"),
        ({"networkPolicy": {}}, "name its pods in networkPolicy.scrapers"),
        ({"networkPolicy": {"scrapers": [{}]}}, "schema"),
        ({"serviceMonitor": {"vllm": True}}, "no effect"),
        ({"engine": "disagg"}, "no effect"),
    ],
)
def test_vllm_values_that_cannot_work_are_refused(change, remedy):
    with pytest.raises(AssertionError, match=remedy):
        rendered(VLLM_ON_GPUS | change, "Deployment")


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
