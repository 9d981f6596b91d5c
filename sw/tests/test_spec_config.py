"""Presets, config files and their refusals."""

import json
from dataclasses import replace

import pytest

from gemmate_hw.spec.config import Config, config_from_dict, config_to_dict
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import Geometry
from gemmate_hw.spec.job import fingerprint
from gemmate_hw.spec.presets import preset_files

TEXT = 'base = "tiny"\nblock_out = 8  # wider\nclock_mhz = 187.5\n'
MEMORY = """[memory]
bytes_per_cycle = 4.5
credit_bytes = 64
read_latency_cycles = 9
write_latency_cycles = 3
"""


@pytest.fixture
def load(tmp_path):
    def from_text(text, encoding="utf-8"):
        path = tmp_path / "my config.toml"
        path.write_bytes(text.encode(encoding))
        return Config.load(path)

    return from_text


@pytest.mark.parametrize("name", preset_files())
def test_a_preset_survives_json(name):
    config = Config.load(name)
    assert config_from_dict(json.loads(json.dumps(config_to_dict(config)))) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_overrides_its_base(load, encoding, newline):
    expected = replace(Config.load("tiny"), block_out=8, clock_mhz=187.5)
    assert load(TEXT.replace("\n", newline), encoding) == expected


def test_the_default_base(load):
    assert load("cores = 1") == Config.load("ultra96")


def test_keys_that_no_program_depends_on_leave_the_fingerprint(load):
    keys = """macs_per_dsp = 1\naddress_bits = 64\nid_bits = 6\nburst_beats = 64
    reset_polarity = "high"\nmodule_prefix = "npu_0"\n"""
    assert fingerprint(load(keys)) == fingerprint(load("cores = 1")) != fingerprint(load(TEXT))


def test_no_burst_is_longer_than_a_page(load):
    assert Geometry(load("burst_beats = 256\nbus_bits = 512")).burst_beats == 64


def test_a_memory_table(load):
    config = load(TEXT + MEMORY)
    assert (config.memory.bytes_per_cycle, config.memory.read_latency_cycles) == (4.5, 9)
    assert config_from_dict(config_to_dict(config)) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("blok_in = 8", "unknown key 'blok_in'; did you mean 'block_in'"),
        ("block_in = 12", "block_in = 12: must be a power of two"),
        ("block_in = 16.0", "block_in = 16.0"),
        ('block_in = "16"', "block_in = '16': .* with no quotes"),
        ("memory_ports = true", "memory_ports = True"),
        ("input_kib = 96", "input_kib = 96: must be a power of two"),
        ("weight_kib = 1099511627776", "weight_kib = 1099511627776"),
        ("block_in = 64\nblock_out = 64\nweight_kib = 1", "weight_kib = 1: must be at least"),
        ("address_bits = 65", "address_bits = 65: must be an integer from 32 to 64"),
        ("burst_beats = 24", "burst_beats = 24: must be a power of two from 2 to 256"),
        ("reset_polarity = 0", 'reset_polarity = 0: must be "low" or "high"'),
        ("reset_polarity = []", "reset_polarity = "),
        *(
            (f"module_prefix = {prefix}", "module_prefix = .*: must be up to 32 lower-case")
            for prefix in (
                '""',
                '"2x"',
                '"a b"',
                '"../a"',
                '"a\\n"',
                '"Npu"',
                '"wire"',
                '"aclk"',
                "7",
            )
        ),
        ("clock_mhz = nan", "clock_mhz = nan"),
        ('base = "ultra69"', "base = 'ultra69': must be one of"),
        ('memory = "ddr9"', "memory = 'ddr9': must be one of"),
        (MEMORY.replace("= 9", "= 0"), "memory.read_latency_cycles = 0"),
        (MEMORY.replace("credit_", "credt_"), "'memory.credt_bytes'; did you mean 'credit_bytes'"),
        (MEMORY + "cores = 1", "unknown key 'memory.cores'"),
        (MEMORY.replace("4.5", '"4.5"'), "memory.bytes_per_cycle = '4.5': .* with no quotes"),
        pytest.param(MEMORY.replace("4.5", "9" * 400), r"bytes_per_cycle = 9+\.\.\.9+:", id="rate"),
        ('bass = "tiny"', "did you mean 'base'"),
        ("[memory]\ncredit_bytes = 64", "exactly the keys"),
        ("block_in: 8", "not valid TOML.*line 1"),
        ("cores = 1\nblock_in =\xa08", r"line 2.*'block_in =\\xa08'"),
        ("block_in =", "not valid TOML.*end of document"),
        ("", "sets no key"),
        pytest.param("cores = " + "[\n" * 5000, "nested", id="deep"),
        pytest.param("#" * 100_000, "the limit is 65,536 characters", id="huge"),
    ],
)
def test_refusals_name_the_file_and_the_cause(load, text, message):
    with pytest.raises(GemmateError, match=f"my config.toml: .*{message}"):
        load(text)


def test_sources_that_cannot_be_read(load, tmp_path):
    with pytest.raises(GemmateError, match="save it as UTF-8"):
        load(TEXT, "utf-16")
    with pytest.raises(GemmateError, match=r"neither a file nor a preset.*ultra96"):
        Config.load("ultra69")
    with pytest.raises(GemmateError, match="directory"):
        Config.load(tmp_path)
    for source in (None, 0, Config.load("tiny")):
        with pytest.raises(GemmateError, match="must be a path"):
            Config.load(source)
