"""Reading config.pbtxt: what is accepted, and how faults are told."""

import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from clearspan.repository.config import schema
from clearspan.repository.config.json_form import config_from_json, config_to_json
from clearspan.repository.config.pbtxt.parser import parse
from clearspan.repository.config.pbtxt.tokens import decode, tokenize

PLAIN = """name: "m"
max_batch_size: 8
input [ { name: "A" data_type: TYPE_FP32 dims: [ -1, 3 ] optional: true } ]
parameters { key: "k" value { string_value: "é" } }
"""


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode(),
        ("# old Mac\n" + PLAIN).replace("\n", "\r").encode(),
        b"# caf\xe9 \xff\n" + PLAIN.encode(),
        *(
            PLAIN.replace(old, new).encode()
            for old, new in [
                ("-1", "- 1"),
                (" ", "\u00a0"),
                (" ", "\t"),
                ("\n", ";\n"),
                ('"', "'"),
                ("true", "True,"),
                ("8", "0x8"),
                ("8", "010"),
                ("8", "0 max_batch_size: 8"),
                ("TYPE_FP32", "11"),
                ("[ -1, 3 ]", "-1 dims: 3 dims: []"),
                ("input [", "input: ["),
                ('{ string_value: "é" }', '< string_value: "\\303" "\\xa9" >'),
                ("é", "\\u00e9"),
                ("parameters", 'parameters [ { key: "k" } ] parameters'),
            ]
        ),
    ],
)
def test_every_spelling_gives_the_same_config(data):
    parsed = parse(decode(data))
    assert parsed.faults == []
    assert parsed.config == text_format.Parse(PLAIN, schema.empty_config())


@pytest.mark.parametrize(
    ("text", "column", "said"),
    [
        ("input { data_type: FP32 }", 20, "write `TYPE_FP32`"),
        ("input { data_type: TYPE_BYTES }", 20, "write `TYPE_STRING`"),
        ("input { data_type: float32 }", 20, "write `TYPE_FP32`"),
        ('input { data_type: "TYPE_FP32" }', 20, "unquoted"),
        ("instance_group { kind: KIND_CUP }", 24, "`KIND_CPU`"),
        ("max_batchsize: 8", 1, "did you mean `max_batch_size`"),
        ("inputs [ { dims: [ 1 ] } ]", 1, "did you mean `input`"),
        ("decoupled: true", 1, "inside `model_transaction_policy`"),
        ("max_batch_size: 2.0", 17, "takes an integer"),
        ("max_batch_size: 08", 17, "leading zero"),
        ("max_batch_size: 3000000000", 17, "2147483647"),
        ("max_batch_size = 8", 16, "max_batch_size:"),
        ("max_batch_size: 1 max_batch_size: 2", 19, "set twice"),
        ("max_batch_size: [ 1 ]", 17, "not a list"),
        ("backend: my-own", 10, "no quotes"),
        ("backend: \u201cpython\u201d", 10, "plain quotes"),
        ('backend: "python', 10, "not closed"),
        ('backend: "C:\\dir"', 10, "unknown escape"),
        ("input { dims [ 1 ] }", 9, "colon"),
        ("input { dims: [ 1, ] }", 18, "ends in a comma"),
        ("input { dims: [ 1 2 ] }", 19, "comma is missing"),
        ("input { dims: [ None ] }", 17, "-1 for any size"),
        ("input [ {} {} ]", 12, "comma is missing"),
        ("input { optional: FALSE }", 19, "`false`"),
        ("input { dims: 1", 7, "never closed"),
        ("input { dims: 1 output { dims: 1 }", 17, "is the `}` missing"),
        ("input { dims: 1 } }", 19, "closes more brackets"),
        ("dynamic_batching: true", 19, "in braces"),
        ("dynamic_batching {} sequence_batching {}", 21, "together with `dynamic_batching`"),
        ("// a comment", 1, "use `#`"),
        ("this is my model", 1, "a comment starts with"),
        ('{ "name": "m" }', 1, "not JSON"),
    ],
)
def test_one_mistake_is_one_fault_with_its_place_and_remedy(text, column, said):
    (fault,) = parse(f"# first line\n{text}\n").faults
    assert (fault.token.line, fault.token.column) == (2, column)
    assert said in f"{fault.problem} {fault.hint}"


def test_several_faults_are_found_at_once():
    text = 'nmae: "m"\nmax_batch_size: ${size}\ninput { data_type: FP32 dims: [ $N, x ] }\n'
    assert [fault.token.text for fault in parse(text).faults] == [
        "nmae",
        "${size}",
        "FP32",
        "$N",
        "x",
    ]


def scalars(field):
    if field.enum_type:
        return st.sampled_from([value.number for value in field.enum_type.values])
    if allowed := schema.INTEGER_RANGES.get(field.type):
        return st.integers(allowed[0], allowed[-1])
    if field.type == field.TYPE_STRING:
        return st.text(max_size=6)
    return st.booleans() if field.type == field.TYPE_BOOL else st.floats(-1e6, 1e6, width=32)


def fill(draw, message):
    message.SetInParent()
    fields = list(message.DESCRIPTOR.fields)
    for field in draw(st.lists(st.sampled_from(fields), max_size=4)) if fields else ():
        target = getattr(message, field.name)
        if schema.is_map(field):
            key, value = field.message_type.fields
            if value.message_type:
                fill(draw, target[draw(scalars(key))])
            else:
                target[draw(scalars(key))] = draw(scalars(value))
        elif field.message_type:
            fill(draw, target.add() if schema.is_repeated(field) else target)
        elif schema.is_repeated(field):
            target.extend(draw(st.lists(scalars(field), max_size=3)))
        else:
            setattr(message, field.name, draw(scalars(field)))


@st.composite
def configs(draw):
    config = schema.empty_config()
    fill(draw, config)
    return config


@settings(max_examples=60)
@given(configs(), st.booleans(), st.booleans(), st.booleans())
def test_whatever_protobuf_writes_is_read_back(config, one_line, utf8, short):
    text = text_format.MessageToString(
        config, as_one_line=one_line, as_utf8=utf8, use_short_repeated_primitives=short
    )
    parsed = parse(decode(text.encode()))
    assert (parsed.faults, parsed.config) == ([], config)


@settings(max_examples=60)
@given(configs())
def test_json_form_loses_nothing(config):
    assert config_from_json(config_to_json(config)) == config


@settings(max_examples=300)
@given(st.data())
def test_damaged_text_is_refused_or_read_as_protobuf_reads_it(data):
    words = [token.text for token in tokenize(PLAIN)]
    junk = st.sampled_from([*words, "$X", "${x}", "<", ">", "=", "'", "\\", "\n", "9" * 99, "/*"])
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(words)))
        words[at : at + data.draw(st.integers(0, 2))] = data.draw(st.lists(junk, max_size=2))
    text = " ".join(words)

    parsed = parse(text)

    assert all(1 <= fault.token.line <= text.count("\n") + 1 for fault in parsed.faults)
    if not parsed.faults:
        assert parsed.config == text_format.Parse(text.replace("- ", "-"), schema.empty_config())
