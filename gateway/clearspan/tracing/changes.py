"""What happens to a server and its models, as opposed to a request. The history keeps these."""

from typing import Literal

from msgspec import Struct

ChangeKind = Literal["server_start", "load", "load_failed", "restart"]


class Change(Struct, omit_defaults=True):
    """One event that may explain why a service behaves differently afterwards."""

    kind: ChangeKind
    wall_ns: int
    server: str
    model: str = ""
    version: str = ""
    digest: str = ""  # This is the hash of the config and the code, as steps have it.
    config: str = ""  # This is the text of the model's config, for a load.
    # These are all the versions of the model that serve after a load.
    serving: tuple[str, ...] = ()
    max_batch_size: int = 0
    span_id: str = ""  # This names the trace of the load or the restart.
    detail: str = ""  # This is the instance that restarted, or the code of a load's error.
    is_remote: bool = False  # The load was of a model that passes its calls to another server.
