import codecs
from datetime import UTC, datetime

import pytest

from serve_app.config.yaml_files import FileError, parse_document
from serve_app.tenants.file import load_tenants, parse_tenants
from serve_app.tenants.keys import hash_key, new_key
from tests.resources import ROOT

ONE, TWO = hash_key("one"), hash_key("two")
FILE = f"""\
tenants:
  acme:  # Zoë's team
    keys: ["{ONE}"]
    weight: 2
    requests_per_minute: 600
    models: [chat]
  gateway:
    keys:
      - hash: {TWO}
        name: edge
        expires: 2027-06-30
    acts_for: [acme]
"""


def parse(text):
    return parse_tenants(text.encode(), "t.yaml").tenants


def test_a_file_is_read():
    acme, gateway = parse(FILE).values()
    assert (acme.keys[0].hash, acme.weight, acme.requests_per_minute) == (ONE, 2, 600)
    assert (acme.models, acme.max_slots, acme.admin) == (("chat",), None, False)
    assert (gateway.keys[0].name, gateway.acts_for) == ("edge", ("acme",))


def test_the_manuals_example_is_valid():
    example = (ROOT / "docs/tenants.md").read_text().split("```yaml\n")[1].split("```")[0]
    assert parse(example)["acme"].tokens_per_minute == 200_000


def test_a_hash_is_what_sha256sum_prints():
    assert hash_key("abc") == "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    assert len({new_key() for _ in range(100)}) == 100


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + FILE.encode(),
        FILE.replace("\n", "\r\n").encode(),
        FILE.replace("\n", "\r").encode(),
        FILE.encode("utf-16"),
        FILE.encode("utf-16-be"),
        FILE.encode("utf-32"),
        f"---\nversion: 1\n{FILE}".encode(),
        FILE.replace(ONE, ONE.upper()).encode(),
        FILE.replace("[chat]", "chat").replace("600", '"600"').encode(),
    ],
    ids=["bom", "crlf", "cr", "utf-16", "utf-16-bare", "utf-32", "version", "capitals", "loose"],
)
def test_other_ways_of_saving_mean_the_same(content):
    assert parse_tenants(content, "t.yaml").tenants == parse(FILE)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("2027-06-30", datetime(2027, 7, 1, tzinfo=UTC)),
        ("2027-06-30 12:00", datetime(2027, 6, 30, 12, tzinfo=UTC)),
        ("2027-06-30T12:00:00+02:00", datetime(2027, 6, 30, 10, tzinfo=UTC)),
        ("9999-12-31", datetime(9999, 12, 31, tzinfo=UTC)),
    ],
)
def test_expiry(written, meant):
    assert parse(FILE.replace("2027-06-30", written))["gateway"].keys[0].expires == meant


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("weight", "wieght", "t.yaml:4: tenants.acme.wieght: unknown key; did you mean weight?"),
        (
            "expires: 2027-06-30",
            "weight: 2",
            "keys[0].weight: unknown key here; it belongs under tenants.NAME",
        ),
        ("weight: 2", "expires: 2027-06-30", "it belongs under tenants.NAME.keys[]"),
        ("weight: 2", "weight: 0", "t.yaml:4: tenants.acme.weight: should be greater than"),
        ("weight: 2", "weight: true", "t.yaml:4: tenants.acme.weight: expected a number"),
        ("weight: 2", "weight: nan", "t.yaml:4: tenants.acme.weight:"),
        ("600", "200.000", "t.yaml:5: tenants.acme.requests_per_minute: expected a whole number"),
        ("600", "-1", "t.yaml:5: tenants.acme.requests_per_minute: should be greater than"),
        ("[chat]", "", "t.yaml:6: tenants.acme.models: expected a list"),
        ("2027-06-30", "06/07/2027", "t.yaml:11: tenants.gateway.keys[0].expires: expected a date"),
        ("2027-06-30", "2027-02-30", "t.yaml:11: tenants.gateway.keys[0].expires: expected a date"),
        ("- hash:", "- hsah:", "t.yaml:9: tenants.gateway.keys[0].hash: is required"),
        (TWO, ONE, "t.yaml:9: tenants.gateway.keys[0]: this key already belongs to acme"),
        (TWO, hash_key(""), "t.yaml:9: tenants.gateway.keys[0].hash: this is the hash of an empty key"),
        ("[acme]", "[acne]", "t.yaml:12: tenants.gateway.acts_for[0]: this file has no such tenant"),
        ("gateway:", "acme:", "t.yaml:7: tenants.acme: is given twice, first on line 2"),
        ("gateway:", "a b:", "t.yaml:7: tenants.a b: a tenant's name is"),
        ("    weight", "\tweight", "indent with spaces, not tabs"),
        ("weight: 2", "weight:\xa02", "line 4 has a no-break space"),
        ("tenants:", "```yaml\ntenants:", "remove the Markdown fence on line 1"),
        ("weight: 2", "weight: \x07", "t.yaml:4: holds the character U+0007"),
        (
            "tenants:",
            "version: 2\ntenants:",
            "t.yaml:1: version: this release reads version 1, not version 2",
        ),
        (FILE, "# nothing\n", "t.yaml:1: is empty"),
        (FILE, "- acme\n", "t.yaml:1: expected `key: value` lines"),
        (FILE, "tenants: &t {a: *t}", "contains itself"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    with pytest.raises(FileError) as error:
        parse(FILE.replace(old, new))
    assert message in str(error.value)


def test_a_key_pasted_in_place_of_its_hash_is_refused_and_not_shown():
    with pytest.raises(FileError, match=r"t.yaml:3: tenants.acme.keys\[0\]: expected sha256") as error:
        parse(FILE.replace(ONE, "sw-secret"))
    assert "sw-secret" not in str(error.value)
    assert error.value.__suppress_context__


def test_unreadable_files_are_named(tmp_path):
    with pytest.raises(FileError, match=r"none\.yaml: No such file"):
        load_tenants(tmp_path / "none.yaml")
    with pytest.raises(FileError, match=r"t\.yaml:2: .* save the file as UTF-8"):
        parse_tenants(FILE.encode("cp1252"), "t.yaml")


def test_values_are_read_by_yaml_1_2():
    data = parse_document(b"a: 1:4\nb: no\nc: 010\nd: 1e-3\ne: '1'\nf: True\ng:\n7: 2027-01-01", "f").data
    assert data == {
        "a": "1:4", "b": "no", "c": "010", "d": 0.001, "e": "1", "f": True, "g": None, "7": "2027-01-01",
    }  # fmt: skip


def test_tenants_can_share_limits_by_anchor():
    tenants = parse("tenants:\n  a: &tier {weight: 3, max_slots: 2}\n  b: {<<: *tier, weight: 1}\n  c:")
    assert [(each.weight, each.max_slots) for each in tenants.values()] == [(3, 2), (1, 2), (1, None)]
