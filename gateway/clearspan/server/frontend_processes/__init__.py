"""Runs the HTTP and gRPC ports in processes of their own, for `--frontends N`.

A *front-end process* does all that `transport/` and `frontends/` do: TLS, access, parsing and
encoding. The *scheduler*, which is the server's first process, keeps the queues, the sequences, the
workers and the records. So batching and statistics are as exact as in a single process.

    job                 in the scheduler    in a front-end process
    life and death      pool, process       main
    connections         acceptor            main
    inference           core_server         core_client
    large outputs       lending             lending
    all other routes    queries             queries
    models              mirror              mirror
    clients' regions    pool                main

A large input goes from a front end to a worker through `clearspan_engines.protocol.input_loans`.

The two sides exchange `messages` over a `link`. Limits that hold for the whole server are counted
in shared memory, in `counters`, so that a front end can refuse a request without asking.
"""
