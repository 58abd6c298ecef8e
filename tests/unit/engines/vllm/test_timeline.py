"""What the gateway is told of a call's way through vLLM."""

from time import monotonic
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clearspan_engines.protocol import frames
from clearspan_engines.vllm.prefixes import RecentPrefixes
from clearspan_engines.vllm.timeline import Submission, Timeline
from harness.fake_worker import FakeWorker

PARAMETERS = SimpleNamespace(
    max_tokens=9, temperature=0, top_p=1, top_k=0, seed=None, skip_reading_prefix_cache=False
)


class Call:
    def __init__(self, prefixes=None):
        self.worker = FakeWorker()
        (self.call,) = self.worker.execute(1)
        prefixes = prefixes or RecentPrefixes(4)
        self.timeline = Timeline(self.call, self.worker.responder, prefixes, slots=2)

    def submit(self, tokens, choices=1, **prompt):
        submission = Submission.of({"type": "token"} | prompt, PARAMETERS, None)
        for _ in range(choices):
            stats = SimpleNamespace(num_generation_tokens=0, num_preemptions=0, scheduled_ts=0)
            submission.sequences.append(
                SimpleNamespace(
                    prompt_token_ids=tokens,
                    prompt_len=len(tokens),
                    num_cached_tokens=0,
                    stats=stats,
                )
            )
        self.timeline.add(submission)

    def generate(self, count, at_secs=None):
        for sequence in self.timeline.sequences:
            stats = sequence.stats
            stats.scheduled_ts = stats.first_token_ts = stats.last_token_ts = at_secs or monotonic()
            stats.num_generation_tokens = count
        self.timeline.check_scheduled()

    def finish(self, error=""):
        return {e.attributes["name"]: e for e in self.timeline.finish("m", error)}

    @property
    def usage(self):
        return self.worker.sent(frames.Counted)[-1].usage


def test_a_call_is_queued_once_and_each_prompt_is_counted_once():
    call = Call()
    call.submit([1, 2, 3], choices=2)
    call.submit([4], choices=2)
    call.timeline.check_scheduled()
    assert not call.worker.sent(frames.Dequeued)

    call.generate(5)
    spans = call.finish()

    (enqueued,), (dequeued,) = call.worker.sent(frames.Enqueued), call.worker.sent(frames.Dequeued)
    assert (spans["queue"].at_ns, spans["prefill"].at_ns) == (enqueued.at_ns, dequeued.at_ns)
    assert (call.usage.input_tokens, call.usage.output_tokens, call.usage.sequences) == (4, 20, 4)


def test_a_call_that_is_cancelled_in_the_queue_never_leaves_it():
    call = Call()
    call.submit([1])
    call.call.cancelled = True
    spans = call.finish("request_cancelled")

    assert list(spans) == ["generate", "tokenize", "queue"]
    assert spans["generate"].attributes["attributes"]["gen_ai.response.finish_reasons"] == ["abort"]
    assert not call.worker.sent(frames.Dequeued)


@pytest.mark.parametrize("engine_secs", [1e-3, 1e12])
def test_an_engine_with_another_clock_gives_no_negative_span(engine_secs):
    call = Call()
    call.submit([1])
    call.generate(2, engine_secs)

    spans = call.finish()
    assert len(spans) == 5
    assert all(span.at_ns <= span.attributes["end_ns"] for span in spans.values())


@pytest.mark.parametrize(
    ("second", "repeated"), [({}, 8), ({"cache_salt": "other"}, 0), ({"type": "multimodal"}, 0)]
)
def test_a_prompt_repeats_only_one_whose_cache_it_could_have_used(second, repeated):
    prefixes, tokens = RecentPrefixes(4), list(range(12))
    first, meanwhile, later = Call(prefixes), Call(prefixes), Call(prefixes)
    first.submit(tokens)
    meanwhile.submit(tokens)
    first.generate(1)
    later.submit(tokens, **second)

    assert (meanwhile.usage.repeated_tokens, later.usage.repeated_tokens) == (0, repeated)


@given(st.lists(st.integers(0, 9), max_size=80), st.integers(1, 8))
def test_a_repeat_is_never_overstated_and_at_most_halved(shared, block_size):
    prefixes = RecentPrefixes(block_size)
    prefixes.remember([*shared, *[10] * 40], "scope")
    found = prefixes.longest_repeat([*shared, *[11] * 40], "scope")

    assert found <= len(shared) < max(2 * found, block_size)
