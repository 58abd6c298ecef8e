"""Reading a model's config, and completing it in `auto_complete_config`."""

import json
from typing import Any

from ._typing import MaybeNone

Config = dict[str, Any]


def get_input_config_by_name(model_config: Config, name: str) -> Config | MaybeNone:
    return _find(model_config.get("input", ()), name)


def get_output_config_by_name(model_config: Config, name: str) -> Config | MaybeNone:
    return _find(model_config.get("output", ()), name)


def using_decoupled_model_transaction_policy(model_config: Config) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def _find(tensors: Any, name: str) -> Config | None:
    return next((tensor for tensor in tensors if tensor["name"] == name), None)


class ModelConfig:
    """The config that `auto_complete_config` may add to, but may not contradict."""

    def __init__(self, model_config: str) -> None:
        self._model_config: Config = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._model_config)

    def as_dict(self) -> Config:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        written = self._model_config["max_batch_size"]
        if written > max_batch_size:
            raise _conflict("max_batch_size", written, max_batch_size)
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for other in ("sequence_batching", "ensemble_scheduling"):
            if other in self._model_config:
                raise _conflict("the scheduler", other, "dynamic_batching")
        self._model_config.setdefault("dynamic_batching", {})

    def add_input(self, input: Config) -> None:
        self._add("input", input, ("optional",))

    def add_output(self, output: Config) -> None:
        self._add("output", output, ())

    def set_model_transaction_policy(self, transaction_policy_dict: Config) -> None:
        _check_keys("the transaction policy", transaction_policy_dict, (), ("decoupled",))
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if policy.setdefault(key, value) != value:
                raise _conflict(key, policy[key], value)

    def _add(self, kind: str, tensor: Config, optional_keys: tuple[str, ...]) -> None:
        subject = f"{kind} `{tensor.get('name', '')}`"
        _check_keys(subject, tensor, ("name", "data_type", "dims"), optional_keys)
        tensor = {**tensor, "dims": [int(size) for size in tensor["dims"]]}
        written = _find(self._model_config[kind], tensor["name"])
        if written is None:
            self._model_config[kind].append(tensor)
            return
        for key, value in tensor.items():
            if written.get(key) not in (None, False, [], "TYPE_INVALID", value):
                raise _conflict(f"`{key}` of {subject}", written[key], value)
        written.update(tensor)


def _check_keys(
    subject: str, given: Config, required: tuple[str, ...], optional: tuple[str, ...]
) -> None:
    if missing := [key for key in required if key not in given]:
        raise ValueError(f"{subject} lacks {', '.join(missing)}")
    if unknown := [key for key in given if key not in required + optional]:
        raise ValueError(f"{subject} has {unknown}, but takes only {list(required + optional)}")


def _conflict(subject: str, written: object, wanted: object) -> ValueError:
    return ValueError(
        f"{subject} is {written} in config.pbtxt, but auto_complete_config sets it to {wanted}"
    )
