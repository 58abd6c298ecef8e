"""Checks that a model names a backend that clearspan can run, or is a well-formed ensemble."""

from collections.abc import Iterator

from clearspan_engines.findings.catalogue.configs import CONFIG_INVALID, ENGINE_UNSUPPORTED
from clearspan_engines.findings.finding import Finding, name_list, near_match
from clearspan_engines.findings.nearby import describe_folder

from ..config.backends import BACKENDS, EXPORT_ADVICE, REMOTE_ADVICE, backend_named
from ..model_source import ModelSource


def check_backend(source: ModelSource) -> Iterator[Finding]:
    """Report a backend or platform that is unknown, unsupported, missing or contradictory."""
    config, model = source.config, f"model `{source.name}`"
    backend = backend_named(config.backend)

    def invalid(field: str, problem: str, hint: str) -> Finding:
        return source.finding(CONFIG_INVALID, (field,), f"{model} {problem}", hint)

    if config.HasField("ensemble_scheduling") or "ensemble" in (config.platform, config.backend):
        hint = 'an ensemble has `platform: "ensemble"` and no `backend`'
        if config.backend:
            yield invalid("backend", f"is an ensemble, but has backend `{config.backend}`", hint)
        elif config.platform != "ensemble":
            yield invalid("platform", f"has steps, but the platform `{config.platform}`", hint)
        elif not config.ensemble_scheduling.step:
            hint = "list them in `ensemble_scheduling { step [ ... ] }`"
            yield invalid("platform", "is an ensemble with no steps", hint)
    elif backend and backend.engine:
        if backend.platform not in ("", config.platform):
            problem = f"has backend `{backend.name}`, but the platform `{config.platform}`"
            yield invalid("platform", problem, "remove whichever is wrong; one is enough")
    elif config.backend:
        guess = None if backend else _runnable_backend_like(config.backend)
        advice = backend.advice if backend else EXPORT_ADVICE
        yield source.finding(
            ENGINE_UNSUPPORTED,
            ("backend",) if ("backend",) in source.text.field_lines else ("platform",),
            f"{model} needs the backend `{config.backend}`, which clearspan does not have",
            f'did you mean `backend: "{guess}"`?' if guess else f"{REMOTE_ADVICE}; or {advice}",
            backend=config.backend,
        )
    elif config.platform:
        guess = _runnable_backend_like(config.platform)
        backends = name_list(dict.fromkeys(_runnable_backends()))
        hint = f"name a backend in its place: {backends}; if only Triton runs it, {REMOTE_ADVICE}"
        if near_match(config.platform, ["ensemble"]):
            hint = 'write `platform: "ensemble"`'
        elif guess:
            hint = f'write `backend: "{guess}"` in its place'
        yield invalid("platform", f"has the unknown platform `{config.platform}`", hint)
    elif source.versions:  # If there is no version, the missing folder is the fault.
        files = name_list(
            backend.filename for backend in BACKENDS if backend.engine and backend.filename
        )
        version = str(source.versions[-1])
        folder = f"{source.label}/{version}"
        problem = f"names no backend, and {folder} holds none of {files}"
        nearby = describe_folder(source.directory, source.directory / version, source.label)
        hint = f"add the model file, or set `backend` and `default_model_filename`; {nearby}"
        yield invalid("backend", problem, hint)


def _runnable_backends() -> list[str]:
    return [backend.name for backend in BACKENDS if backend.engine]


def _runnable_backend_like(word: str) -> str | None:
    by_engine = {backend.engine: backend.name for backend in BACKENDS if backend.engine}
    return by_engine.get(word.lower()) or near_match(word, _runnable_backends())
