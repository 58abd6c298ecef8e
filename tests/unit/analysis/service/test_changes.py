from clearspan.analysis.service.changes import change_documents
from clearspan.tracing.changes import Change


def load(server, *, is_remote):
    config = 'backend: "remote"' if is_remote else 'backend: "python"'
    return Change("load", 1, server, "m", "1", config, config, ("1",), is_remote=is_remote)


def changed(*loads):
    return [document["changed"] for document in change_documents(loads, private=True)]


def test_a_remote_model_does_not_replace_the_model_of_its_name_that_it_calls():
    node, gateway = load("node", is_remote=False), load("gateway", is_remote=True)

    assert changed(node, gateway, node, gateway) == [[], [], [], []]


def test_moving_a_model_to_another_server_is_a_change():
    assert changed(load("a", is_remote=False), load("a", is_remote=True)) == [[], ["config"]]
