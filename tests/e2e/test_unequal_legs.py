"""Legs that were configured differently, and a decode pool that is the short one."""

import json
import shutil
from types import SimpleNamespace

import pytest
import requests

from tests.lab import home
from tests.lab.cluster.client import HUNG, Pair, busy, eventually, greedy, metric, post, prompt
from tests.lab.cluster.processes import STOCK, Cluster

pytestmark = pytest.mark.full

# Admits 336 tokens, while SGLang's own check passes 393.
SMALL_DECODE = "--max-total-tokens 400 --num-reserved-decode-tokens 64"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    other = shutil.copytree(home.model_folder("llama"), tmp_path_factory.mktemp("other") / "model")
    (other / "chat_template.jinja").write_text("{% for m in messages %}User: {{ m.content }}\n{% endfor %}Bot:")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["Ġrain"], vocabulary["Ġsnow"] = vocabulary["Ġsnow"], vocabulary["Ġrain"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with Cluster("0.5.19", env={"SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "2"}) as cluster:
        prefill = cluster.worker("prefill", "--guard-pool clamp")
        stock = cluster.worker("decode", SMALL_DECODE, launcher=STOCK)
        decode = cluster.worker(
            "decode", f"{SMALL_DECODE} --guard-pool clamp --context-length 450 --tokenizer-path {other}"
        )
        routers = [cluster.router(kind, prefill, decode) for kind in ("sglang-router", "smg")]
        yield SimpleNamespace(cluster=cluster, pair=Pair(prefill, decode), stock=stock, routers=routers)


def test_the_very_first_refusal_has_the_difference_logged(fleet):
    reply = post(f"{fleet.routers[0].url}/generate", greedy(prompt(480)))
    assert (reply.status, reply.seconds < 2) == (400, True)
    assert "longer than the model's context length (450 tokens)" in reply.text
    difference = "differ in: context length (1024 and 450), chat template, tokenizer."
    assert eventually(lambda: difference in fleet.pair.decode.log(), 5)


def test_another_chat_template_is_named(fleet):
    body = {"model": "lab", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
    for router in fleet.routers:
        reply = post(f"{router.url}/v1/chat/completions", body)
        assert (reply.status, "chat template" in reply.text) == (400, True), reply


def test_another_tokenizer_is_named(fleet):
    reply = fleet.pair.ask({"text": "Tomorrow it will rain", "sampling_params": {"max_new_tokens": 2}})
    assert (reply.status, "different prompt" in reply.text, "tokenizer" in reply.text) == (500, True, True)


def test_a_prompt_between_decodes_capacity_and_its_pool_blocks_only_stock(fleet):
    with_stock = Pair(fleet.pair.prefill, fleet.stock)
    assert with_stock.ask(greedy(prompt(336))).tokens == fleet.pair.ask(greedy(prompt(336))).tokens
    assert with_stock.ask(greedy(prompt(337)), timeout=2).status == HUNG
    with_stock.abort_all()
    for router in fleet.routers:
        reply = post(f"{router.url}/generate", greedy(prompt(337)))
        assert (reply.status, reply.seconds < 2, "Input length (337 tokens)" in reply.text) == (
            400,
            True,
            True,
        )
    assert requests.get(f"{fleet.pair.decode.url}/v1/models").json()["data"][0]["max_model_len"] == 336
    assert eventually(lambda: not busy(fleet.pair.prefill) and not busy(fleet.pair.decode), 10)


def test_decode_follows_a_prefill_that_restarts_with_another_pool(fleet):
    fleet.pair.prefill.stop()
    # Until its heartbeat has failed twice, SGLang's decode keeps writing to the old process's sockets.
    assert eventually(lambda: "Lost connection with prefill" in fleet.pair.decode.log(), 120)
    prefill = fleet.cluster.worker("prefill", "--guard-pool clamp --max-total-tokens 256", replaces=fleet.pair.prefill)
    fleet.cluster.wait()
    pair = Pair(prefill, fleet.pair.decode)
    assert len(pair.ask(greedy(prompt(249), 1)).tokens) == 1
    before = metric(pair.decode.url, "sglang_guard_rejections_total", reason="too_long")

    def refused_by_decode_itself():  # rather than on prefill's notice, as until it has the new limit
        assert pair.ask(greedy(prompt(300))).status == 400
        return metric(pair.decode.url, "sglang_guard_rejections_total", reason="too_long") > before

    assert eventually(refused_by_decode_itself, 30)
    alone = post(f"{pair.decode.url}/generate", greedy(prompt(300), **pair.room()))
    assert (alone.status, "(250 tokens)" in alone.text) == (400, True)
