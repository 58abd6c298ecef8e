"""Black-box fault drills for a KServe v2 server that takes tritonserver's flags."""

from . import composites, inputs, lifecycle, resources, traffic, workers

DRILLS = {
    name: drill
    for module in (workers, traffic, inputs, lifecycle, composites, resources)
    for name, drill in module.DRILLS.items()
}
