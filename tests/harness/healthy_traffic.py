"""Simulated services with nothing wrong. Each function draws one at random, and returns records."""

import math

from .simulated_service import Request, Stage, arrivals, simulate

MODEL = "service"
CLIENTS = ("shop", "news", "mail", "maps")


def _serve(rng, requests, secs, **options):
    """Run requests on one model or an ensemble, whose slowest step takes `secs(request)`."""
    noise, instances = rng.uniform(0.03, 0.5), rng.choice((1, 1, 2, 4))
    main = Stage(MODEL, lambda request, _: secs(request) * instances, instances, noise=noise)
    for name, value in options.items():
        setattr(main, name, value)
    if rng.random() < 0.5:
        return simulate(rng, requests, main)
    main.model = "main"
    first = Stage("first", lambda request, _: secs(request) / 4, noise=noise)
    return simulate(rng, requests, first, main, model=MODEL)


def _draw(rng):
    """Return a time for each call, a rate that keeps an instance up to 60% busy, and a duration."""
    secs = 10 ** rng.uniform(-3.3, -0.7)
    rate = rng.uniform(0.05, 0.6) / secs
    return secs, rate, rng.choice((60, 300, 1500)) / rate


def _client(rng):
    return lambda at: rng.choices(CLIENTS, (6, 3, 2, 1))[0]


def steady(rng):
    secs, rate, length = _draw(rng)
    return _serve(rng, arrivals(rng, 0, length, rate, client=_client(rng)), lambda _: secs)


def bursts(rng):
    """Up to forty requests arrive at once, from one client, and the queue then drains."""
    secs, size, requests = 10 ** rng.uniform(-3, -1.3), rng.randrange(5, 40), []
    period = size * secs / rng.uniform(0.1, 0.5)
    for number in range(rng.randrange(5, 30)):
        client = rng.choice(CLIENTS)
        requests += [
            Request(number * period + rng.uniform(0, 0.01), client=client) for _ in range(size)
        ]
    trickle = arrivals(rng, 0, requests[-1].at, 0.1 / secs, client=_client(rng))
    return _serve(rng, requests + trickle * (rng.random() < 0.5), lambda _: secs)


def mixed_sizes(rng):
    """Lengths follow a long tail or have two modes, and time grows with them or their square."""
    secs, rate, length = _draw(rng)
    share, power = rng.uniform(0.02, 0.5), rng.choice((1, 1, 2))

    def size(at):
        if power == 1 and share < 0.3:
            return 2000 if rng.random() < share else 50
        return 1 + int(min(rng.lognormvariate(5, 1), 2000))

    requests = arrivals(rng, 0, length, rate, length=size, client=_client(rng))
    usual = sum(request.length**power for request in requests) / len(requests)
    return _serve(rng, requests, lambda request: secs * (0.2 + 0.8 * request.length**power / usual))


def daily_cycle(rng):
    """The rate swings tenfold, and calls are a fifth slower at the peak. A day is made short."""
    secs, peak, length = _draw(rng)
    day, phase = 4 * length / rng.uniform(0.7, 3.5), rng.uniform(0, math.tau)

    def level(at):
        return 0.55 + 0.45 * math.sin(math.tau * at / day + phase)

    requests = arrivals(rng, 0, 4 * length, lambda at: peak * level(at), client=_client(rng))
    return _serve(rng, requests, lambda request: secs * (1 + level(request.at) / 5))


def few_requests(rng):
    """The first call is slow, as a cold model's is."""
    secs = 10 ** rng.uniform(-3, 0)
    requests = [Request(60.0 * n, rng.randrange(1, 500)) for n in range(rng.randrange(1, 45))]
    return _serve(rng, requests, lambda request: secs * (1 if request.at else 20))


def harmless_deploys(rng):
    """Each version is within a tenth of the last, and its first calls are slow."""
    secs, rate, length = _draw(rng)
    factors = [rng.uniform(0.95, 1.05) for _ in range(rng.randrange(2, 5))]
    life = length / len(factors)

    def took(request):
        return secs * factors[int(request.at // life)] * (5 if request.at % life < 2 / rate else 1)

    requests = arrivals(rng, 0, length, rate, client=_client(rng))
    return _serve(rng, requests, took, version=lambda request: str(int(request.at // life) + 1))


def fleet(rng):
    """Three servers differ by up to a fifth, and a few requests fail for no common reason."""
    secs, rate, length = _draw(rng)
    speeds = {f"{host}:8000": rng.uniform(0.9, 1.1) for host in "abc"}
    requests = arrivals(
        rng, 0, length, rate, client=_client(rng), server=lambda at: rng.choice([*speeds])
    )
    return _serve(
        rng, requests, lambda r: secs * speeds[r.server], fails=lambda _: rng.random() < 0.004
    )


def branches(rng):
    """A steady share of the requests, which may be one client's, takes a far slower branch."""
    secs, rate, length = _draw(rng)
    share, noise, by_client = 10 ** rng.uniform(-2, -0.2), rng.uniform(0.03, 0.5), rng.random()
    requests = arrivals(rng, 0, length, rate, client=_client(rng))
    hard = {
        r.at for r in requests if (r.client == "maps" if by_client < 0.3 else rng.random() < share)
    }
    stages = (
        Stage("router", lambda *_: secs / 20, noise=noise),
        Stage("large", lambda *_: secs, noise=noise, runs=lambda request: request.at in hard),
        Stage("small", lambda *_: secs / 20, noise=noise, runs=lambda r: r.at not in hard),
    )
    return simulate(rng, requests, *stages, model=MODEL)


KINDS = (steady, bursts, mixed_sizes, daily_cycle, few_requests, harmless_deploys, fleet, branches)
