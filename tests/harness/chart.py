"""Renders the Helm chart with the real helm."""

import json
import subprocess

import yaml

from . import needs

HELM = needs.ROOT / "deploy/helm"
CLAIM = {"volume": {"persistentVolumeClaim": {"claimName": "models"}}}
SMALLEST = {"secrets": {"allowAnonymous": True}, "gateway": {"repository": CLAIM}}


def run(*command, stdin=None):
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)


def helm_template(values, release="test"):
    command = (needs.program("helm"), "template", release, HELM / "clearspan", "--values=-")
    return run(*command, stdin=json.dumps(values))


def render(values, release="test"):
    result = helm_template(values, release)
    assert result.returncode == 0, result.stderr
    return [document for document in yaml.safe_load_all(result.stdout) if document]


def of_kind(documents, kind):
    return [document for document in documents if document["kind"] == kind]
