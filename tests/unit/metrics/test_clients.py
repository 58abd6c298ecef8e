"""The client as a metric label."""

from clearspan.metrics.clients import IDLE_NS, OTHER, ClientMeter
from clearspan.metrics.requests import RequestMeter
from clearspan.tracing.records import Record
from clearspan_engines.findings.catalogue.requests import API_KEY_REQUIRED

NO_KEY = API_KEY_REQUIRED("no key", "send one")


class Metered:
    def __init__(self, max_clients):
        self.now_ns, self.models = 10, {"m"}
        self.meter = ClientMeter(self.models.__contains__, max_clients, lambda: self.now_ns)

    def send(self, *clients, model="m", kind="http", error=None):
        for client in clients:
            record = Record("span", "trace", kind, "route", model, 0, self.now_ns - 1, [])
            record.client, record.end_ns, record.error = client, self.now_ns, error
            self.meter.ended(record, False)

    def counts(self, name="clearspan_client_requests_total", by="client"):
        samples = (s for family in self.meter.families(self.models) for s in family.samples)
        return {s.labels[by]: s.value for s in samples if s.name == name and s.value}


def test_names_beyond_the_limit_share_one_label():
    metered = Metered(2)
    metered.send("a", "", "b", "c", "a", "d", "e")
    metered.send("loader", kind="load")

    assert metered.counts() == {"a": 2, "": 1, "b": 1, OTHER: 3}
    assert metered.counts("clearspan_client_request_duration_seconds_count") == metered.counts()
    assert metered.counts("clearspan_requests_total", by="outcome") == {"ok": 7}


def test_an_idle_client_gives_its_place_up():
    metered = Metered(2)
    metered.send("gone", "stays")
    metered.now_ns += IDLE_NS + 1
    metered.send("stays")
    assert metered.counts() == {"stays": 2}

    metered.send("new")
    assert metered.counts() == {"stays": 2, "new": 1}


def test_a_request_without_a_key_takes_no_place():
    metered = Metered(1)
    metered.send("stranger", error=NO_KEY)
    metered.send("shop")

    assert metered.counts() == {OTHER: 1, "shop": 1}
    assert metered.counts(by="outcome") == {"invalid": 1, "ok": 1}


def test_only_present_models_are_labels():
    metered = Metered(1)
    metered.send("a")
    metered.send("a", model="typo")
    assert metered.counts(by="model") == {"m": 1, "": 1}

    metered.models.clear()
    assert metered.counts(by="model") == {"": 1}


def test_the_usual_metrics_never_have_the_label():
    metered = Metered(1)
    metered.send("a")
    usual = {family.name for family in RequestMeter(bool).families(set())}

    families = metered.meter.families({"m"})
    labelled = {f.name for f in families if any("client" in s.labels for s in f.samples)}
    assert labelled and labelled.isdisjoint(usual)
