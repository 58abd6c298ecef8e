"""Checks real requests and responses against a server's own OpenAPI document."""

import json
import re

from jsonschema import Draft202012Validator


def operations(document):
    """Yield the method, the path and the description of each operation."""
    for path, item in document["paths"].items():
        yield from ((key.upper(), path, item[key]) for key in item if key != "servers")


def closed(node):
    """Copy a document, so that its objects refuse the fields that they do not describe."""
    if isinstance(node, list):
        return [closed(item) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {key: closed(value) for key, value in node.items()}
    return {"additionalProperties": False} | copy if "properties" in copy else copy


class Contract:
    """`check` raises unless the document describes a response, and a request that succeeded."""

    def __init__(self, document):
        self.document = document
        self.succeeded = set()  # These are the IDs of the operations that were seen to.

    def check(self, response):
        request, operation = response.request, self.operation(response.request)
        described = operation["responses"].get(str(response.status_code))
        if response.is_success:
            assert described, f"{request.url} is not described as succeeding"
            self.succeeded.add(operation["operationId"])
            known = {parameter["name"] for parameter in operation.get("parameters", ())}
            assert set(request.url.params) <= known
            assert described.get("headers", {}).keys() <= set(response.headers)
            self._check_body(operation.get("requestBody", {}), request.headers, request.read())
        described = described or operation["responses"]["default"]
        self._check_body(described, response.headers, response.read())
        assert response.content or not response.is_success or "content" not in described
        return response

    def operation(self, request):
        found = [
            (path.count("{"), operation)
            for method, path, operation in operations(self.document)
            if method == request.method
            and re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", path), request.url.path)
        ]
        return min(found, key=lambda pair: pair[0])[1]

    def _check_body(self, described, headers, body):
        if not body:
            assert not described.get("required")
            return
        media_type = headers["content-type"].partition(";")[0]
        schema = described["content"][media_type]["schema"]
        validator = Draft202012Validator(schema | {"components": self.document["components"]})
        if media_type == "application/json":
            validator.validate(json.loads(body))
        elif media_type == "text/event-stream":
            for data in re.findall(r"^data: (.*)", body.decode(), re.MULTILINE):
                validator.validate(data if data == "[DONE]" else json.loads(data))
