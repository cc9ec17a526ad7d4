"""The router's flags, file and start."""

import subprocess
import sys

import pytest

from plait.errors import ConfigError
from plait.router.options import FIELDS, read_route_options, route_options
from support.places import ROOT
from support.servers import PLAIT


def test_set_beats_flags_which_beat_the_file(tmp_path):
    file = tmp_path / "route.yaml"
    file.write_text(
        "prefill: [a:1, 'https://b/plait/']\ndecode: c:3\nport: 1\nmax-local-prefill: 5\n"
        "policy: round-robin\npeer_key: 0123\n"
    )
    sets = ["port=3", "decode=d:4,[::1]:5"]
    options = read_route_options({"port": "2", "policy": "cache-aware", "host": None}, file, sets)
    assert options.prefill == ("http://a:1", "https://b/plait")
    assert options.decode == ("http://d:4", "http://[::1]:5")
    assert (options.port, options.policy, options.max_local_prefill) == (3, "cache-aware", 5)
    assert (options.host, options.peer_key) == ("127.0.0.1", "0123")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"worker": None}, "Give --worker URL"),
        ({"worker": None, "prefill": "a:1"}, "both --prefill URL and --decode URL"),
        ({"decode": "b:1"}, "not both kinds"),
        ({"worker": ["a:1", "http://a:1/"]}, "http://a:1 is given twice"),
        ({"worker": "ftp://a"}, "begins with http"),
        ({"worker": "a:port"}, "Port could not be cast"),
        ({"worker": "a:1/v1"}, "without /v1"),
        ({"worker": "a:1?x=1"}, "perhaps a path"),
        ({"worker": ":8001"}, "needs a host"),
        ({"worker": "me:secret@a:1"}, "cannot hold credentials"),
        ({"worker": [1]}, "Expected `str`"),
        ({"policy": "random"}, "choose from round-robin"),
        ({"polcy": "random"}, "Did you mean 'policy'"),
        ({"decode_policy": "round-robin"}, "--decode-policy needs --prefill"),
        ({"max_local_prefill": -1}, ">= 0"),
        ({"health_timeout": "nan"}, "health_timeout"),
        ({"api_key": "secret\n"}, "printable ASCII"),
        ({"api_key": ""}, "not empty"),
    ],
)
def test_a_bad_setting_is_named(settings, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        route_options({"worker": "a:1"} | settings)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("key", ["api_key", "peer_key"])
def test_a_blank_key_is_not_taken_for_no_key(tmp_path, key):
    (tmp_path / "route.yaml").write_text(f"{key}:\n")
    with pytest.raises(ConfigError, match=f"{key} has no value"):
        read_route_options({"prefill": "a:1", "decode": "a:2"}, tmp_path / "route.yaml")


def test_the_command_refuses_in_one_line():
    done = subprocess.run([*PLAIT, "route"], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("plait: error: Give --worker") and done.stderr.count("\n") == 1


def test_it_needs_no_model_library():
    barred = ["torch", "transformers", "tokenizers", "llguidance", "huggingface_hub"]
    code = f"import sys, plait.cli.main, plait.router.run; print(set({barred}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_option_is_described():
    text = (ROOT / "docs/router.md").read_text()
    assert not [name for name in FIELDS if f"`--{name.replace('_', '-')}" not in text]
