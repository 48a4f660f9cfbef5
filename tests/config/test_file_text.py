"""Config and tenants files mean the same however they are saved, and names stay as they were typed."""

import codecs
import json

import pytest

from serve_app.cli import main
from serve_app.tenants.file import load_tenants

ENCODINGS = {
    "utf-8": [b"", codecs.BOM_UTF8],
    "utf-16-le": [b"", codecs.BOM_UTF16_LE],
    "utf-16-be": [b"", codecs.BOM_UTF16_BE],
    "utf-32-le": [codecs.BOM_UTF32_LE],
    "utf-32-be": [codecs.BOM_UTF32_BE],
}
NAMES = ["007", "0x1F", "0o17", "1_000", "no", "on", "1:30", "2027-06-30", ".inf"]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "file.yaml"


@pytest.fixture
def aliases(file, capsys):
    def read():
        assert main(["check", "--print", str(file)]) == 0
        return json.loads(capsys.readouterr().out)["models"][0]["aliases"]

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("encoding", "bom"), [(name, bom) for name in ENCODINGS for bom in ENCODINGS[name]])
def test_every_encoding_and_line_ending(file, aliases, encoding, bom, newline):
    file.write_bytes(bom + f"port: 9000{newline}alias: Zoë🙂{newline}".encode(encoding))
    assert aliases() == ["Zoë🙂"]
    file.write_bytes(bom + f"tenants:{newline}  a:{newline}    models: Zoë🙂".encode(encoding))
    assert load_tenants(file).tenants["a"].models == ("Zoë🙂",)


@pytest.mark.parametrize("name", NAMES)
def test_a_models_name_stays_text(file, aliases, name):
    file.write_text(f"alias: {name}")
    assert aliases() == [name]
    file.write_text(f"tenants:\n  a:\n    models: {name}")
    assert load_tenants(file).tenants["a"].models == (name,)


@pytest.mark.parametrize("name", ["007", "0x1F", "no", "1e3", "1.10", "true", "null"])
def test_a_tenants_name_stays_text(file, name):
    file.write_text(f"tenants:\n  {name}: {{}}")
    assert list(load_tenants(file).tenants) == [name]


@pytest.mark.parametrize(("written", "name"), [("1e3", "1000.0"), ("1.10", "1.1"), ('"1e3"', "1e3")])
def test_a_value_that_is_a_decimal_number_needs_quotes_to_keep_its_spelling(file, aliases, written, name):
    file.write_text(f"alias: {written}")
    assert aliases() == [name]


@pytest.mark.parametrize("bom", [b"", codecs.BOM_UTF8])
def test_a_file_in_another_encoding_is_refused_with_its_line(file, capsys, bom):
    file.write_bytes(bom + "port: 9000\nalias: Zoë\n".encode("cp1252"))
    assert main(["check", str(file)]) == 2
    assert f"{file}:2: cannot be read as text; save the file as UTF-8" in capsys.readouterr().err
