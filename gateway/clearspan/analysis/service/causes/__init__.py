"""The finders of causes, a file for each topic. To add one, write it and put it in the list.

A finder takes an `Inquiry` and yields causes. The order matters: each sees what the earlier ones
found, and passes over a model whose slowness is explained. So a queue behind a bad deploy is put
down to the deploy, and not to a lack of instances.

stalls.py, outages.py and failed_loads.py are in no list. They report a running server's present
state, which the history does not have.
"""

from collections.abc import Callable, Iterable

from .base import Cause, Inquiry
from .batching import find_batching_faults
from .branch_shares import find_busier_branches
from .clients import find_heavy_clients
from .cold_starts import find_cold_starts
from .crowded_engine import find_crowded_engines, find_preemptions
from .deploys import find_deploys
from .errors import find_errors
from .fanout import find_fanout
from .gateway import find_busy_gateway
from .inputs import find_grown_inputs
from .long_prompts import find_long_prompts
from .model_queue import find_full_model_queues
from .restarts import find_restarts
from .saturation import find_saturation
from .sequence_slots import find_full_sequence_slots
from .slowdowns import find_slowdowns
from .stragglers import find_slow_instances, find_slow_servers
from .token_growth import find_missed_prefix_caches, find_token_growth

FINDERS: list[Callable[[Inquiry], Iterable[Cause]]] = [
    find_cold_starts,
    find_deploys,
    find_slow_servers,
    find_slow_instances,
    find_missed_prefix_caches,
    find_long_prompts,
    find_heavy_clients,
    find_token_growth,
    find_grown_inputs,
    find_fanout,
    find_busier_branches,
    find_restarts,
    find_busy_gateway,
    find_preemptions,
    find_slowdowns,
    find_batching_faults,
    find_saturation,
    find_full_model_queues,
    find_crowded_engines,
    find_full_sequence_slots,
    find_errors,
]
