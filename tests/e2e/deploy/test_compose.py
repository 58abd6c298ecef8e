"""The Compose stack and the Dockerfiles, as far as they can be checked with no container engine."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
import yaml

from clearspan.cli.flags import read_flags
from clearspan.otlp.config import read_config
from harness import TIMEOUT, Server, ints, json_tensor, needs, scale
from harness.launch import HOST, free_port

COMPOSE = needs.ROOT / "deploy/compose"


def load(name):
    return yaml.safe_load((COMPOSE / name).read_text())


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    command = [needs.program("docker-compose"), "-f", COMPOSE / "compose.yaml", "config"]
    env = os.environ | {"MODELS": str(tmp_path_factory.mktemp("models"))}
    result = subprocess.run([*command, "--format=json"], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def mounts(service):
    binds = [volume for volume in service.get("volumes", ()) if volume["type"] == "bind"]
    return {volume["target"]: Path(volume["source"]) for volume in binds}


def test_every_mounted_file_is_there_and_every_port_is_on_loopback(services):
    sources = [source for service in services.values() for source in mounts(service).values()]
    ports = [port for service in services.values() for port in service.get("ports", ())]
    build = services["clearspan"]["build"]

    assert sources
    assert [source for source in sources if not source.exists()] == []
    assert Path(build["context"], build["dockerfile"]).is_file()
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_each_service_reads_the_file_that_is_mounted_for_it(services):
    for name in ("collector", "tempo", "prometheus"):
        assert services[name]["command"][0].partition("=")[2] in mounts(services[name])
    (provider,) = load("grafana/dashboards.yaml")["providers"]
    assert len(list(mounts(services["grafana"])[provider["options"]["path"]].glob("*.json"))) == 4


def test_traces_metrics_and_links_are_wired_from_end_to_end(services):
    def port(config):
        return int(config["endpoint"].rpartition(":")[2])

    env = services["clearspan"]["environment"]
    settings, warnings = read_flags(services["clearspan"]["command"][1:], env)
    collector, tempo = load("collector.yaml"), load("tempo.yaml")
    (scrape,) = load("prometheus.yml")["scrape_configs"]
    sources = {source["uid"]: source for source in load("grafana/datasources.yaml")["datasources"]}
    (link,) = sources["prometheus"]["jsonData"]["exemplarTraceIdDestinations"]

    assert not warnings
    assert urlsplit(settings.redis_url).hostname in services
    assert read_config((), env).protocol == "http/protobuf"
    receiver = collector["receivers"]["otlp"]["protocols"]["http"]
    assert env["OTEL_EXPORTER_OTLP_ENDPOINT"] == f"http://collector:{port(receiver)}"
    receiver = tempo["distributor"]["receivers"]["otlp"]["protocols"]["grpc"]
    assert collector["exporters"]["otlp"]["endpoint"] == f"tempo:{port(receiver)}"
    assert scrape["static_configs"] == [{"targets": [f"clearspan:{settings.metrics_port}"]}]
    assert link["name"] == "trace_id"
    tempo_url = f"http://tempo:{tempo['server']['http_listen_port']}"
    assert sources[link["datasourceUid"]]["url"] == tempo_url


def test_the_servers_command_serves_the_console_on_a_published_port(services, tmp_path):
    """The harness's folder stands in for /models, and everything listens on loopback."""
    service = services["clearspan"]
    settings, _ = read_flags(service["command"][1:], {})
    assert settings.ui_address == "0.0.0.0"
    assert settings.ui_port in [port["target"] for port in service["ports"]]

    port = free_port()
    flags = [
        flag for flag in service["command"][1:] if flag not in ("--model-repository", "/models")
    ]
    flags += [f"--ui-address={HOST}", f"--ui-port={port}"]
    # With no XDG_CONFIG_HOME, as in the image, the token is where the docs say to read it.
    env = {"HOME": str(tmp_path), "XDG_CONFIG_HOME": ""}
    with Server(tmp_path, [scale("double", 2)], flags, env=env) as server:
        body = {"inputs": [json_tensor("IN", ints([21]))]}
        span_id = server.http.post("/v2/models/double/infer", json=body).headers["x-span-id"]
        token = (tmp_path / ".config/clearspan/debug-token").read_text().strip()
        url = f"http://{HOST}:{port}/traces/{span_id}?token={token}"
        page = httpx.get(url, headers={"Host": "localhost:8003"}, timeout=TIMEOUT, trust_env=False)

    assert page.status_code == 200


def test_prometheus_takes_its_config_and_rules(services, tmp_path):
    for target, source in mounts(services["prometheus"]).items():
        shutil.copy(source, tmp_path / Path(target).name)
    command = [needs.program("promtool"), "check", "config", tmp_path / "prometheus.yml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("name", ["Dockerfile", "Dockerfile.gpu"])
def test_a_dockerfile_copies_what_exists_and_does_not_run_as_root(name):
    text = (needs.ROOT / "deploy" / name).read_text()
    copied = " ".join(re.findall(r"^COPY (?!--)(.+) \S+$", text, re.MULTILINE)).split()
    context = (needs.ROOT / ".dockerignore").read_text().splitlines()
    project = (needs.ROOT / "pyproject.toml").read_text()

    assert copied
    for source in copied:
        assert (needs.ROOT / source).exists()
        assert f"!{source}" in context
    for extra in re.search(r"^ARG EXTRAS=(.+)$", text, re.MULTILINE)[1].split(","):
        assert f"\n{extra} = [" in project
    assert re.findall(r"^USER (.+)$", text, re.MULTILINE) == ["10001:10001"]
