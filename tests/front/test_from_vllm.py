"""What vLLM's flags, and the options behind them, do to a model and a server."""

import json
import re
import shutil

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from plait import LLM, CheckpointError, ConfigError, SamplingParams
from plait.cli.main import _parser
from plait.compat.options import read_options
from plait.config.checkpoint import Checkpoint
from plait.config.reasons import Reasons
from plait.config.settings import resolve_budget
from plait.frontend.defaults import Defaults
from plait.runtime.design import design_engine
from plait.runtime.loading import DeviceInfo
from plait.runtime.peers.setup import identity_of
from plait.runtime.stores.fingerprint import fingerprint
from support.places import POCKET, ROOT
from support.servers import Server

pytestmark = pytest.mark.xdist_group("server")

GIB = 1 << 30
COUNT = [{"role": "user", "content": "Count from 3 to 6."}]
CONFIG = json.loads((POCKET / "config.json").read_text())
LONGEST = CONFIG["max_position_embeddings"]
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": LONGEST}


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(POCKET, tmp_path / "model")


@pytest.fixture
def plan(capsys):
    def run(model, *flags):
        args = _parser().parse_args(["plan", str(model), "--json", *flags])
        args.run(args)
        return json.loads(capsys.readouterr().out)

    return run


def test_a_vllm_command_serves_on_two_ranks(model, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text((model / "chat_template.jinja").read_text(), "utf-8-sig", newline="\r\n")
    (model / "chat_template.jinja").unlink()
    # A process that lacked the overrides could not load this.
    (model / "config.json").write_text(json.dumps(CONFIG | {"hidden_size": 8}))
    overrides = {"text_config": {"hidden_size": CONFIG["hidden_size"]}}
    flags = ["--served-model-name", "a", "b", "-pp", "2", "--device", "cpu"]
    flags += ["--max-model-len", "1K", "--chat-template", template, "--enable-auto-tool-choice"]
    flags += ["--hf-overrides", json.dumps(overrides)]
    flags += ["--default-chat-template-kwargs", '{"enable_thinking": false}']
    flags += ["--override-generation-config.temperature", "0"]
    with Server(model, *flags) as server:
        cards = server.http.get("/v1/models").json()["data"]
        assert [(one["id"], one["max_model_len"]) for one in cards] == [("a", 1024), ("b", 1024)]
        assert server.http.get("/v1/models/b").json()["id"] == "b"
        assert server.http.get("/v1/models/c").status_code == 404
        for own, thinks in (({}, False), ({"enable_thinking": True}, True)):
            body = {"model": "b", "messages": COUNT, "chat_template_kwargs": own}
            reply = server.http.post("/v1/chat/completions", json=body).json()
            message = reply["choices"][0]["message"]
            assert (reply["model"], message["content"]) == ("a", "3, 4, 5, 6.")
            assert bool(message.get("reasoning_content")) == thinks
        assert server.log.count("enable_auto_tool_choice has no effect") == 1


def test_keywords_a_seed_and_the_tokenizer():
    def run():
        keywords = dict(max_model_len=256, kv_cache_memory_bytes="64M", enforce_eager=True, seed=1)
        with LLM(model=POCKET, chat_template="{{ messages[0].content }}!", **keywords) as llm:
            tokenizer = llm.get_tokenizer()
            assert tokenizer.apply_chat_template(COUNT, tokenize=False) == "Count from 3 to 6.!"
            tokenizer("a b c d", truncation=True, max_length=1)
            results = llm.chat([COUNT] * 2, SamplingParams(temperature=50, max_tokens=8))
            assert tokenizer.decode(results[0].prompt_token_ids) == "Count from 3 to 6.!"
            return [one.outputs[0].token_ids for one in results]

    first, second = run()
    assert first != second and [first, second] == run()


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        (dict(chat_template="a\n{% if %}"), "not valid Jinja, on line 2"),
        (dict(override_generation_config={"top_p": 7}), "sampling-defaults, top_p must be"),
        (dict(override_generation_config={"max_new_tokens": 7}), "cannot set max_new_tokens"),
        (dict(default_chat_template_kwargs={"messages": []}), "cannot set messages"),
    ],
)
def test_a_bad_default_is_refused_before_the_weights_load(model, keywords, cause):
    (model / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=cause):
        LLM(model, **keywords)


def test_generation_config_is_overridden_or_ignored(model):
    (model / "generation_config.json").write_text('{"do_sample": false, "top_k": 5}')

    def sampling(**keywords):
        found = Defaults.of(Checkpoint.open(model), read_options(keywords)).sampling
        return found["temperature"], found["top_k"]

    assert sampling() == (0, 5)
    assert sampling(override_generation_config={"temperature": 0.5}) == (0.5, 5)
    assert sampling(generation_config="vllm") == (1, 0)
    assert sampling(generation_config="vllm", override_generation_config={"top_k": 2}) == (1, 2)


def test_yarn_lengthens_the_context(plan):
    flags = "--max-model-len", str(2 * LONGEST)
    with pytest.raises(ConfigError, match=f"takes 2 to {LONGEST}"):
        plan(POCKET, *flags)
    found = plan(POCKET, *flags, "--hf-overrides", json.dumps({"rope_parameters": YARN}))
    assert (found["max_request_tokens"], found["report"]) == (2 * LONGEST, [])
    with pytest.raises(CheckpointError, match="factor must be a number, and is '2'"):
        plan(POCKET, "--rope-scaling", json.dumps(YARN | {"factor": "2"}))


def names(folder=POCKET, **keywords):
    options = read_options(keywords | {"role": "prefill", "device": "cpu"})
    checkpoint = Checkpoint.open(folder, options)
    design = design_engine(checkpoint, options)
    facts = design.spec, design.precision, options, design.settings.parallel
    return fingerprint(checkpoint, *facts), identity_of(checkpoint, options, design)["model"]


def test_overrides_are_part_of_the_fingerprint_and_the_identity():
    assert names() == names(hf_overrides={})
    assert not set(names()) & set(names(hf_overrides={"rope_parameters": YARN}))


def test_modelopts_own_file_is_part_of_them_too(tmp_path):
    folder, found = shutil.copytree(POCKET, tmp_path / "model"), set()
    for exempt in ["lm_head"], ["lm_head", "*linear_attn*"]:
        settings = {"quantization": {"quant_algo": "FP8", "exclude_modules": exempt}}
        (folder / "hf_quant_config.json").write_text(json.dumps(settings))
        found.update(names(folder))
    assert len(found) == 4


def test_fp8_quantizes_or_names_the_stored_format(plan, model):
    assert plan(model, "-q", "fp8")["choices"]["quantize"]["reason"] == "as given"
    stored = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    (model / "config.json").write_text(json.dumps(CONFIG | stored))
    found = plan(model, "-q", "fp8")
    assert [note["key"] for note in found["report"]] == ["quantization"]
    assert found | {"report": []} == plan(model)


def test_gptq_settings_may_be_in_a_file_of_their_own(plan, model):
    settings = {"bits": 4, "group_size": 32, "desc_act": False}
    (model / "quantize_config.json").write_text(json.dumps(settings), "utf-8-sig")
    found = plan(model)
    assert found["weight_bytes"] < plan(POCKET)["weight_bytes"]
    (model / "quantize_config.json").unlink()
    stored = {"quantization_config": settings | {"quant_method": "gptq"}}
    (model / "config.json").write_text(json.dumps(CONFIG | stored))
    assert plan(model) == found


def test_the_utilization_is_a_share_of_the_whole_gpu(plan):
    found = plan(POCKET, "--gpu-memory", "80GiB", "--gpu-memory-utilization", "0.5")
    # A few MiB go to the logs of recurrent states.
    assert 0 < (40 - 6) * GIB - found["cache_bytes"] - found["weight_bytes"] < 8 << 20
    # Another program holds 30 GiB, which comes out of the part that plait would leave anyway.
    device = DeviceInfo(torch.device("cuda"), 50 * GIB, 80 * GIB, 1)
    assert [device.bytes_beyond(share) for share in (0.5, 0.9, None)] == [10 * GIB, 0, 0]
    with pytest.raises(ConfigError, match="Raise gpu_memory_utilization"):
        resolve_budget(read_options({"gpu_memory_utilization": 0.1}), "cuda", 0, Reasons())


def test_a_revision_is_asked_of_the_hub(monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda _, revision, **__: asked.append(revision) or POCKET,
    )
    options = read_options({"revision": "v2"})
    assert not Checkpoint.open("some/model", options).notes and asked == ["v2"]
    assert [note.key for note in Checkpoint.open(POCKET, options).notes] == ["revision"]


def test_the_dashboard_and_the_page_name_real_metrics(server):
    server.client.completions.create(model="m", prompt="Count", max_tokens=2)
    families = list(text_string_to_metric_families(server.http.get("/metrics").text))
    samples = [sample for family in families for sample in family.samples]

    def check(query, labels=()):
        selectors = re.findall(r"(plait_\w+)(?:\{(.*?)\})?", query)
        assert selectors, query
        for name, matchers in selectors:
            wanted = dict(re.findall(r'(\w+)="(.*?)"', matchers)).items()
            assert any(
                one.name == name and wanted <= one.labels.items() and one.labels.keys() >= {*labels}
                for one in samples
            ), query

    dashboard = json.loads((ROOT / "examples/grafana.json").read_text())
    check(dashboard["templating"]["list"][-1]["query"])
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        for part in target["expr"].split(" / "):
            check(part, re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", part))))
            assert ("rate(" in part) == bool(re.search(r"_(total|bucket)\{", part))
        assert all(one in target["expr"] for one in re.findall(r"{{(\w+)", target["legendFormat"]))
    rows = re.findall(r"^\| `vllm:.*\| `(.*?)`", (ROOT / "docs/vllm.md").read_text(), re.M)
    assert rows
    for query in rows:
        check(query.replace("_seconds", "_seconds_bucket"))
