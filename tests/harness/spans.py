"""Reads facts from a server's traces."""


def spans_named(server, id, *names):
    return [span for span in server.trace(id)["spans"] if span["name"] in names]


def batch_size(server, id):
    (execute,) = spans_named(server, id, "execute")
    return execute["attributes"]["clearspan.batch.size"]
