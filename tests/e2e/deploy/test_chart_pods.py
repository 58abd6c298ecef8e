"""The chart's probes, TLS settings and repositories, against real servers with the pods' flags."""

import ssl
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from clearspan.cli.flags import read_flags
from harness import NUMBERS, TIMEOUT, ints, json_tensor, python_model, scale, wait_until
from harness.certificates import make_mutual_tls_certificates
from harness.chart import CLAIM, SMALLEST, of_kind, render
from harness.launch import ServerProcess
from harness.s3_server import CREDENTIALS, S3Server

PROBES = ("startupProbe", "readinessProbe", "livenessProbe")
FILES = ["--http-server-cert=c", "--http-server-key=k", "--http-root-cert=r"]
TWENTY_ONE = {"inputs": [json_tensor("IN", ints([21]))]}
GATED = python_model(
    "gated",
    NUMBERS,
    """
    import os, time

    class TritonPythonModel:
        def initialize(self, args):
            while not os.path.exists(os.environ["GATE"]):
                time.sleep(0.02)

        def execute(self, requests):
            return []
    """,
)


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    make_mutual_tls_certificates(folder)
    return folder


def tls_flags(pki, port, switch):
    files = {"server-cert": "server.crt", "server-key": "server.key"}
    files |= {"root-cert": "ca.crt"} if "mutual" in switch else {}
    return [
        f"--{port}-{switch}",
        *(f"--{port}-{flag}={pki / name}" for flag, name in files.items()),
    ]


def containers(documents):
    return [
        d["spec"]["template"]["spec"]["containers"][0] for d in of_kind(documents, "Deployment")
    ]


def variables(container):
    return {item["name"]: item["value"] for item in container["env"] if "value" in item}


@contextmanager
def pod(directory, container, models=(), env=None):
    """Run a container's command, with `directory` standing for the root of its volumes."""
    (directory / "models").mkdir(parents=True)
    for model in models:
        model.write(directory / "models")
    flags = [f.replace("repository=/", f"repository={directory}/") for f in container["args"][1:]]
    server = ServerProcess(directory, None, flags, env=variables(container) | (env or {}))
    try:
        yield server
    finally:
        server.terminate()
        server.reap(TIMEOUT)


def passes(server, container, probe):
    """Ask as the kubelet does: with no client certificate, and trusting any server."""
    assert server.process.poll() is None, server.log()
    asked = container[probe]["httpGet"]
    url = f"{asked['scheme'].lower()}://{server.address[asked['port']]}{asked['path']}"
    try:
        return httpx.get(url, verify=False, trust_env=False, timeout=TIMEOUT).is_success
    except httpx.TransportError:
        return False


def wait_started(server, container):
    wait_until(lambda: passes(server, container, "startupProbe"), "it has started", 3 * TIMEOUT)


@pytest.mark.parametrize(
    ("switch", "others"),
    [
        ("use-ssl", []),
        ("use-ssl-mutual", []),
        ("use-ssl-mutual", ["--frontends=1"]),
        (None, ["--allow-http=false"]),
        (None, ["--http-restricted-api=metadata,health:key=value"]),
    ],
    ids=["TLS", "mutual TLS", "mutual TLS with a front end", "no HTTP", "restricted health"],
)
def test_a_pod_is_live_while_it_loads_and_then_passes_every_probe(tmp_path, pki, switch, others):
    flags = [f for port in ("http", "grpc") for f in tls_flags(pki, port, switch)] if switch else []
    (container,) = containers(render(SMALLEST | {"defaults": {"args": flags + others}}))

    with pod(tmp_path, container, [GATED], {"GATE": str(tmp_path / "gate")}) as server:
        wait_until(lambda: passes(server, container, "livenessProbe"), "it is live", 3 * TIMEOUT)
        assert [passes(server, container, probe) for probe in PROBES] == [False, False, True]
        (tmp_path / "gate").touch()
        wait_started(server, container)
        assert [passes(server, container, probe) for probe in PROBES] == [True, True, True]
        assert '"level":"warning"' not in server.log().replace(" ", "")


def test_the_chart_reads_the_tls_flags_as_the_server_does():
    def variable(name, value):
        return {"env": [{"name": f"CLEARSPAN_HTTP_USE_{name}", "value": value}]}

    cases = [
        {"args": ["--http-use-ssl=TRUE"]},
        {"args": ["--http-use-ssl", "1"]},
        {"args": ["--http-use-ssl", "off"]},
        {"args": ["--http-use-ssl", "--http-use-ssl-mutual"]},
        {"args": ["--http-use-ssl-mutual", "--http-use-ssl"]},
        {"args": ["--http-use-ssl-mutual=yes"]},
        {"args": ["--http-use-ssl-mutual", "--http-use-ssl-mutual=0", "--http-use-ssl=on"]},
        {"args": ["--http-use-ssl=false"]} | variable("SSL", "true"),
        variable("SSL", "true"),
        variable("SSL_MUTUAL", "1"),
    ]
    pools = {
        f"p{number}": case | {"repository": CLAIM, "args": FILES + case.get("args", [])}
        for number, case in enumerate(cases)
    }
    _, *rendered = containers(render(SMALLEST | {"pools": pools}))

    assert len(rendered) == len(cases)
    for container in rendered:
        settings, _ = read_flags(container["args"][1:], variables(container))
        scheme = "HTTPS" if settings.http_use_ssl else "HTTP"
        expected = ("metrics", "HTTP") if settings.http_use_ssl_mutual else ("http", scheme)
        asked = [container[probe]["httpGet"] for probe in PROBES]
        assert {(each["port"], each["scheme"]) for each in asked} == {expected}, container["args"]


@pytest.mark.parametrize(
    "values",
    [
        {"secrets": {"allowAnonymous": True, "values": {"CLEARSPAN_HTTP_USE_SSL_MUTUAL": "true"}}},
        {"defaults": {"probePort": "metrics"}},
    ],
)
def test_flags_in_a_secret_can_move_the_probes_too(values):
    (container,) = containers(render(SMALLEST | values))

    assert {container[probe]["httpGet"]["port"] for probe in PROBES} == {"metrics"}


def test_probes_pass_while_the_metrics_port_has_no_room_for_a_scraper(tmp_path):
    values = {"probePort": "metrics", "args": ["--max-connections=2"]}
    (container,) = containers(render(SMALLEST | {"defaults": values}))

    with pod(tmp_path, container) as server, ExitStack() as scrapers:
        wait_started(server, container)

        def is_full():
            scraper = scrapers.enter_context(httpx.Client(trust_env=False, timeout=TIMEOUT))
            return scraper.get(f"http://{server.address['metrics']}/metrics").status_code == 503

        wait_until(is_full, "a scraper is refused")
        assert [passes(server, container, probe) for probe in PROBES] == [True, True, True]


def test_a_gateway_reaches_a_pool_when_both_have_mutual_tls(tmp_path, pki):
    files = {"rootCert": "ca.crt", "clientCert": "client.crt", "clientKey": "client.key"}
    flags = [flag for port in ("http", "grpc") for flag in tls_flags(pki, port, "use-ssl-mutual")]
    pool_values = {
        "models": ["double"],
        "repository": CLAIM,
        "gatewayTls": {key: str(pki / name) for key, name in files.items()},
    }
    documents = render(SMALLEST | {"defaults": {"args": flags}, "pools": {"a": pool_values}})
    (remotes,), (gateway, pool) = of_kind(documents, "ConfigMap"), containers(documents)
    identity = ssl.create_default_context(cafile=pki / "ca.crt")
    identity.load_cert_chain(pki / "client.crt", pki / "client.key")

    with pod(tmp_path / "pool", pool, [scale("double", 2)]) as node:
        config = tmp_path / "gateway/remote-models/double/config.pbtxt"
        config.parent.mkdir(parents=True)
        name = "test-clearspan-pool-a.default.svc:8001"
        config.write_text(remotes["data"]["double"].replace(name, node.address["grpc"]))
        with pod(tmp_path / "gateway", gateway) as server:
            wait_started(server, gateway)
            url = f"https://{server.address['http']}/v2/models/double/infer"
            answer = httpx.post(
                url, json=TWENTY_ONE, verify=identity, trust_env=False, timeout=TIMEOUT
            )

    assert answer.json()["outputs"][0]["data"] == [42]


def test_a_pod_serves_a_bucket_with_the_secrets_keys_and_caches_it_on_a_writable_volume(tmp_path):
    scale("double", 2).write(tmp_path / "upload")
    home = "/var/lib/clearspan"
    with S3Server(tmp_path / "s3") as s3:
        s3.upload(tmp_path / "upload", "models")
        repository = {"url": s3.url("models"), "existingSecret": "store"}
        documents = render(SMALLEST | {"gateway": {"repository": repository}})
        (container,), (deployment,) = containers(documents), of_kind(documents, "Deployment")
        assert container["envFrom"] == [{"secretRef": {"name": "store"}}]

        # The image sets this variable to a folder of its user's home.
        env = CREDENTIALS | {"CLEARSPAN_STATE_DIR": f"{tmp_path}/pod{home}/state"}
        with pod(tmp_path / "pod", container, env=env) as server:
            wait_started(server, container)
            url = f"http://{server.address['http']}/v2/models/double/infer"
            answer = httpx.post(url, json=TWENTY_ONE, trust_env=False, timeout=TIMEOUT)
            copies = list((tmp_path / f"pod{home}").rglob("model.py"))

    assert answer.json()["outputs"][0]["data"] == [42]
    assert copies
    assert {"name": "home", "mountPath": home} in container["volumeMounts"]
    volumes = deployment["spec"]["template"]["spec"]["volumes"]
    assert volumes == [{"name": name, "emptyDir": {}} for name in ("home", "tmp")]
