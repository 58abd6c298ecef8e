"""The Helm chart, on a real kube-apiserver. No pod runs there, so its commands are run here."""

import base64
import json
import secrets
import ssl
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import yaml

from clearspan.settings import Settings
from harness import TIMEOUT, Server, ints, json_tensor, needs, scale
from harness.chart import CLAIM, HELM, SMALLEST, helm_template, of_kind, render, run
from harness.collector import Collector
from harness.console import running_console
from harness.launch import HOST, free_port, isolated_environment
from harness.services import service

EXAMPLE = yaml.safe_load((HELM / "example.yaml").read_text())
POOLS_ONLY = {
    "secrets": {"values": {"CLEARSPAN_API_KEY": 'k:"ey'}},
    "image": {"pullSecrets": [{"name": "registry"}]},
    "service": {"type": "LoadBalancer", "sessionAffinity": "ClientIP"},
    "defaults": {"env": [{"name": "A", "value": "1"}], "podAnnotations": {"a": "b"}},
    "gateway": {"autoscaling": {"enabled": True, "queueMillis": 0}, "maxUnavailable": "25%"},
    "pools": {
        "twenty-letters-long1": {
            "models": ["double"],
            "repository": CLAIM,
            "gpus": 0,
            "args": ["--capture=failures"],
            "serviceAccountName": "reader",
            "nodeSelector": {"disk": "fast"},
            "tolerations": [{"key": "spot", "operator": "Exists"}],
            "volumes": [{"name": "extra", "emptyDir": {}}],
            "volumeMounts": [{"name": "extra", "mountPath": "/extra"}],
        }
    },
}
MUTUAL = ["--http-use-ssl-mutual", "--grpc-use-ssl-mutual"]
LOCKED_DOWN = {
    "secrets": {"existingSecret": "keys"},
    "defaults": {"args": MUTUAL, "fsGroup": 1000690000},
    "gateway": {"repository": {"url": "s3://bucket/path", "existingSecret": "store"}},
    "pools": {
        "chat": {
            "models": ["chat"],
            "repository": {"url": "gs://bucket/chat"},
            "runtimeClassName": "nvidia",
            "rollout": "stop-first",
            "gatewayTls": {"clientCert": "/tls/client.crt", "clientKey": "/tls/client.key"},
        }
    },
}
WITH_CONSOLE = {
    "secrets": {"values": {"CLEARSPAN_API_KEY": "key", "CLEARSPAN_DEBUG_TOKEN": "the-token"}},
    "gateway": {"repository": CLAIM, "replicas": 1},
    "console": {
        "enabled": True,
        "allowHosts": ["console.example.com"],
        "env": [{"name": "A", "value": "1"}],
        "podAnnotations": {"a": "b"},
        "nodeSelector": {"disk": "fast"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "volumes": [{"name": "ca", "configMap": {"name": "ca"}}],
        "volumeMounts": [{"name": "ca", "mountPath": "/ca"}],
    },
}


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    etcd, apiserver, kubectl, openssl = map(
        needs.program, ("etcd", "kube-apiserver", "kubectl", "openssl")
    )
    directory, token, port = tmp_path_factory.mktemp("cluster"), secrets.token_hex(), free_port()
    clients, peers = (f"http://{HOST}:{free_port()}" for _ in range(2))
    key, certificate = directory / "server.key", directory / "server.crt"
    run(
        *(openssl, "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"),
        *("-addext", f"subjectAltName=IP:{HOST}", "-keyout", key, "-out", certificate),
    ).check_returncode()
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    etcd_flags = f"""--listen-client-urls={clients} --advertise-client-urls={clients}
        --listen-peer-urls={peers} --initial-advertise-peer-urls={peers}
        --initial-cluster=default={peers} --data-dir=etcd"""
    apiserver_flags = f"""--etcd-servers={clients} --bind-address={HOST} --advertise-address={HOST}
        --secure-port={port} --endpoint-reconciler-type=none --token-auth-file=tokens.csv
        --tls-cert-file=server.crt --tls-private-key-file=server.key --authorization-mode=RBAC
        --service-cluster-ip-range=10.0.0.0/24 --service-account-issuer=test
        --service-account-key-file=server.key --service-account-signing-key-file=server.key"""
    url = f"https://{HOST}:{port}"

    def control(*arguments, stdin=None):
        place = ("--kubeconfig=/dev/null", f"--cache-dir={directory}", f"--server={url}")
        access = (f"--certificate-authority={certificate}", f"--token={token}")
        return run(kubectl, *place, *access, *arguments, stdin=stdin)

    def apply(documents):
        flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors", "-n=strict")
        return control("apply", *flags, "-f-", stdin=yaml.safe_dump_all(documents))

    with (
        httpx.Client(
            verify=ssl.create_default_context(cafile=certificate),
            headers={"Authorization": f"Bearer {token}"},
            trust_env=False,
        ) as client,
        service(directory, [etcd, *etcd_flags.split()], f"{clients}/health"),
        service(directory, [apiserver, *apiserver_flags.split()], f"{url}/readyz", client=client),
    ):
        profile = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("warn", "enforce")]
        for arguments in (
            ("create", "namespace", "strict"),
            ("label", "namespace", "strict", *profile),
            ("create", "-f", Path(__file__).with_name("crds.yaml")),
            ("wait", "crd", "--all", "--for=condition=Established"),
        ):
            result = control(*arguments)
            assert result.returncode == 0, result.stderr
        yield apply


@pytest.mark.parametrize(
    ("values", "release"),
    [
        (SMALLEST, "clearspan"),
        (EXAMPLE, "test"),
        (POOLS_ONLY, "r" * 53),
        (WITH_CONSOLE, "r" * 53),
        (LOCKED_DOWN, "test"),
    ],
    ids=["smallest", "example", "pools only", "console", "mutual TLS and object storage"],
)
def test_the_api_server_takes_it_under_the_restricted_profile(dry_run, values, release):
    documents = render(values, release)
    result = dry_run(documents)

    assert result.returncode == 0, result.stderr
    assert result.stdout.count("(server dry run)") == len(documents)


def test_that_check_refuses_a_pod_that_may_run_as_root(dry_run):
    (deployment,) = of_kind(render(SMALLEST), "Deployment")
    del deployment["spec"]["template"]["spec"]["securityContext"]["runAsNonRoot"]
    result = dry_run([deployment])

    assert result.returncode != 0
    assert "restricted" in result.stderr


def test_the_parts_find_one_another():
    """The API server checks no reference between objects."""
    documents = render(EXAMPLE)
    pods = {d["metadata"]["name"]: d["spec"]["template"] for d in of_kind(documents, "Deployment")}

    def selected(selector):
        return [
            n for n, pod in pods.items() if selector.items() <= pod["metadata"]["labels"].items()
        ]

    (monitor,) = of_kind(documents, "ServiceMonitor")
    (scraped_port,) = [endpoint["port"] for endpoint in monitor["spec"]["endpoints"]]
    scraped, headless = [], []
    for document in of_kind(documents, "Service"):
        spec, labels = document["spec"], document["metadata"]["labels"]
        (name,) = selected(spec["selector"])
        ports = {port["name"] for port in pods[name]["spec"]["containers"][0]["ports"]}
        assert {port["targetPort"] for port in spec["ports"]} <= ports
        assert monitor["spec"]["selector"]["matchLabels"].items() <= labels.items()
        scraped += [name for port in spec["ports"] if port["name"] == scraped_port]
        headless += [document["metadata"]["name"]] * (spec.get("clusterIP") == "None")
    assert sorted(scraped) == sorted(headless) == sorted(pods)
    for budget in of_kind(documents, "PodDisruptionBudget"):
        assert selected(budget["spec"]["selector"]["matchLabels"]) == [budget["metadata"]["name"]]
    scalers = of_kind(documents, "HorizontalPodAutoscaler")
    assert {scaler["spec"]["scaleTargetRef"]["name"] for scaler in scalers} < pods.keys()

    maps = {d["metadata"]["name"]: d["data"] for d in of_kind(documents, "ConfigMap")}
    assert (
        "test-clearspan-pool-chat.default.svc" in maps["test-clearspan-remote-models"]["assistant"]
    )
    chat = pods["test-clearspan-pool-chat"]["spec"]
    assert chat["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert chat["terminationGracePeriodSeconds"] > 120 + 15
    boards = (needs.ROOT / "dashboards/grafana").glob("*.json")
    assert {name: json.loads(text) for name, text in maps["test-clearspan-dashboards"].items()} == {
        f"clearspan-{path.name}": json.loads(path.read_text()) for path in boards
    }


def test_a_zero_overrides_a_default():
    documents = render(POOLS_ONLY)
    (scaler,) = of_kind(documents, "HorizontalPodAutoscaler")

    assert [metric["type"] for metric in scaler["spec"]["metrics"]] == ["Resource"]
    assert "gpu" not in json.dumps(documents)
    assert "fsGroup" not in json.dumps(render(SMALLEST | {"defaults": {"fsGroup": 0}}))


def test_volumes_belong_to_the_pods_group_and_only_the_pool_has_its_runtime_class():
    (plain,) = of_kind(render(SMALLEST), "Deployment")
    security = plain["spec"]["template"]["spec"]["securityContext"]
    gateway, pool = (
        d["spec"]["template"]["spec"] for d in of_kind(render(LOCKED_DOWN), "Deployment")
    )

    assert security["fsGroup"] == security["runAsGroup"]
    assert pool["securityContext"]["fsGroup"] == 1000690000
    assert (gateway.get("runtimeClassName"), pool["runtimeClassName"]) == (None, "nvidia")


def test_a_rollout_takes_a_pools_only_pod_first_only_if_asked_to():
    pools = {
        "one": ({"replicas": 1}, 0),
        "scales-to-one": ({"autoscaling": {"enabled": True}}, 0),
        "no-gpu": ({"gpus": 0}, 0),
        "two": ({}, 1),
        "scales-to-two": ({"replicas": 1, "autoscaling": {"enabled": True, "minReplicas": 2}}, 1),
        "no-spare-gpu": ({"replicas": 1, "rollout": "stop-first"}, 1),
        "spare-gpu": ({"rollout": "start-first"}, 0),
    }
    values = {name: given | {"repository": CLAIM} for name, (given, _) in pools.items()}
    _, *deployments = of_kind(render(SMALLEST | {"pools": values}), "Deployment")

    assert {
        d["metadata"]["name"].partition("-pool-")[2]: d["spec"]["strategy"]["rollingUpdate"]
        for d in deployments
    } == {name: {"maxUnavailable": down, "maxSurge": 1} for name, (_, down) in pools.items()}


@pytest.mark.parametrize(
    ("values", "naming"),
    [
        ({"gateway": {"repository": CLAIM}}, "secrets.allowAnonymous"),
        ({"secrets": {"allowAnonymous": True}}, "nothing to serve"),
        (SMALLEST | {"pools": {"a": {"models": ["m"]}}}, "pools.a needs"),
        (SMALLEST | {"pools": {n: {"models": ["m"], "repository": CLAIM} for n in "ab"}}, "twice"),
        (POOLS_ONLY | {"secrets": POOLS_ONLY["secrets"] | {"allowAnonymous": True}}, "not both"),
        (SMALLEST | {"defaults": {"replicaCount": 3}}, "replicaCount"),
        (SMALLEST | {"console": {"enabled": True}}, "CLEARSPAN_DEBUG_TOKEN"),
        (WITH_CONSOLE | {"gateway": {"repository": CLAIM}}, "CLEARSPAN_REDIS_URL"),
        (WITH_CONSOLE | {"console": {"allowHosts": ["https://example.com"]}}, "allowHosts"),
        (SMALLEST | {"defaults": {"rollout": "Recreate"}}, "stop-first"),
        (SMALLEST | {"gateway": {"repository": {"url": "bucket/path"}}}, "repository/url"),
        (SMALLEST | {"defaults": {"args": [*MUTUAL, "--allow-metrics=0"]}}, "need the metrics"),
        (SMALLEST | {"defaults": {"args": [*MUTUAL, "--metrics-address=::1"]}}, "loopback"),
        (SMALLEST | {"defaults": {"args": [*MUTUAL, "--http-address=::1"]}}, "loopback"),
        (WITH_CONSOLE | {"defaults": {"args": MUTUAL}}, "console.url"),
        (LOCKED_DOWN | {"pools": {"a": {"models": ["m"], "repository": CLAIM}}}, "gatewayTls"),
    ],
)
def test_bad_values_are_refused_by_name(values, naming):
    result = helm_template(values)
    assert result.returncode != 0
    assert naming in result.stderr


def test_the_pods_commands_serve_a_pools_model_through_a_gateway(tmp_path):
    """With volumes as folders and the pool's DNS name as a loopback address."""
    with ExitStack() as stack:
        collector = stack.enter_context(Collector())
        documents = render(POOLS_ONLY | {"tracing": {"endpoint": collector.http_url, "share": 1}})
        (secret,), (remotes,) = of_kind(documents, "Secret"), of_kind(documents, "ConfigMap")
        hidden = {key: base64.b64decode(text).decode() for key, text in secret["data"].items()}

        def start(deployment, models):
            (container,) = deployment["spec"]["template"]["spec"]["containers"]
            directory = tmp_path / deployment["metadata"]["name"]
            env = hidden | {
                item["name"]: item["value"] for item in container["env"] if "value" in item
            }
            # The harness's own folder stands for /models.
            flags = [
                flag.replace("=/remote-models", f"={tmp_path}/remote-models")
                for flag in container["args"][1:]
                if flag != "--model-repository=/models"
            ]
            server = stack.enter_context(Server(directory, models, flags, env=env))
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
            assert not server.findings()
            return server

        gateway_deployment, pool_deployment = of_kind(documents, "Deployment")
        pool = start(pool_deployment, [scale("double", 2)])
        address = f"{pool_deployment['metadata']['name']}.default.svc:8001"
        (tmp_path / "remote-models/double").mkdir(parents=True)
        (tmp_path / "remote-models/double/config.pbtxt").write_text(
            remotes["data"]["double"].replace(address, pool.address["grpc"])
        )
        gateway = start(gateway_deployment, [])

        url, body = "/v2/models/double/infer", {"inputs": [json_tensor("IN", ints([21]))]}
        assert gateway.http.post(url, json=body).status_code == 401
        key = {"Authorization": f"Bearer {hidden['CLEARSPAN_API_KEY']}"}
        answer = gateway.http.post(url, json=body, headers=key)
        assert answer.json()["outputs"][0]["data"] == [42]

        gateway.__exit__(), pool.__exit__()
        spans = collector.trace(answer.headers["x-trace-id"])
        assert len({span.resource["service.name"] for span in spans}) == 2
        assert sum(span.parent_id not in {s.span_id for s in spans} for span in spans) == 1


def test_the_console_is_off_unless_asked_for_and_is_confined_as_the_gateways_are():
    gateway, console = by_component(render(EXAMPLE | {"console": {"enabled": True}}))
    tls = WITH_CONSOLE["gateway"] | {"args": ["--http-use-ssl"]}
    _, with_tls = by_component(render(WITH_CONSOLE | {"gateway": tls}))

    assert "console" not in json.dumps(of_kind(render(EXAMPLE), "Deployment"))
    assert console["securityContext"] == gateway["securityContext"]
    for key in ("securityContext", "image"):
        assert console["containers"][0][key] == gateway["containers"][0][key]
    assert "envFrom" not in console["containers"][0]
    assert "--url=https://test-clearspan.default.svc:8000" in with_tls["containers"][0]["args"]


def by_component(documents):
    """The specs of a gateway's pod and of the console's."""
    pods = [deployment["spec"]["template"] for deployment in of_kind(documents, "Deployment")]
    specs = {pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod["spec"] for pod in pods}
    return specs["gateway"], specs["console"]


def test_the_consoles_command_shows_a_gateways_request(tmp_path):
    """Loopback addresses stand in for the gateways' DNS name and the console's address."""
    documents = render(WITH_CONSOLE)
    (secret,) = of_kind(documents, "Secret")
    hidden = {key: base64.b64decode(text).decode() for key, text in secret["data"].items()}
    gateway, container = (pod["containers"][0] for pod in by_component(documents))
    services = {d["metadata"]["name"]: d["spec"] for d in of_kind(documents, "Service")}
    gateways = f"test-clearspan.default.svc:{services['test-clearspan']['ports'][0]['port']}"
    (exposed,), (port,) = services["test-clearspan-console"]["ports"], container["ports"]
    assert (
        services["test-clearspan-console"]["selector"]["app.kubernetes.io/component"] == "console"
    )
    assert (exposed["targetPort"], port["containerPort"]) == (port["name"], Settings().ui_port)
    assert container["args"][:3] == ["ui", "--address=0.0.0.0", f"--url=http://{gateways}"]

    flags = [flag for flag in gateway["args"][1:] if flag != "--model-repository=/models"]
    with Server(tmp_path, [scale("double", 2)], flags, env=hidden) as server:
        answer = server.http.post(
            "/v2/models/double/infer",
            json={"inputs": [json_tensor("IN", ints([21]))]},
            headers={"Authorization": f"Bearer {hidden['CLEARSPAN_API_KEY']}"},
        )
        env = isolated_environment(tmp_path) | {
            item["name"]: item.get("value") or hidden[item["valueFrom"]["secretKeyRef"]["key"]]
            for item in container["env"]
        }
        arguments = [
            flag.replace(gateways, server.address["http"]).replace("0.0.0.0", HOST)
            for flag in container["args"][1:]
        ]
        with (
            running_console(env, *arguments) as console,
            httpx.Client(base_url=console.link, timeout=TIMEOUT, trust_env=False) as client,
        ):
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                assert client.get(container[probe]["httpGet"]["path"]).status_code == 200
            path = f"/traces/{answer.headers['x-span-id']}?token={hidden['CLEARSPAN_DEBUG_TOKEN']}"
            hosts = ("console.example.com", "test-clearspan-console.default.svc", "example.org")
            statuses = [client.get(path, headers={"Host": host}).status_code for host in hosts]

    assert statuses == [200, 200, 403]
    assert hidden["CLEARSPAN_DEBUG_TOKEN"] not in console.link
