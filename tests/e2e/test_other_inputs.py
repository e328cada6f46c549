"""Legs that agree on the tokens, and differ in something else that decides the KV: weights, embeddings or media."""

import shutil
from types import SimpleNamespace

import pytest

from sglang_guard.policy.refusal import Cause
from tests.e2e.checks import handoffs, picture, refuses, states, status
from tests.lab import home
from tests.lab.cluster.client import Pair, eventually, greedy, post, prompt
from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.install import extra_weights

ROOMY = "--max-total-tokens 1400 --admin-api-key made-up"
BODY = greedy(prompt(40))
full = pytest.mark.full


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("weights")
    return SimpleNamespace(
        base=home.model_folder("llama"),
        copy=shutil.copytree(home.model_folder("llama"), root / "copy"),
        tuned=extra_weights.fine_tune(root / "tuned"),
    )


@pytest.fixture(scope="module", params=[pytest.param("0.5.19", marks=full), "1.0.1"])
def fleet(request, folders):
    with Cluster(request.param) as cluster:
        flags = f"{ROOMY} --disable-radix-cache --dtype bfloat16"  # as embeddings need; the type only on 0.5.19
        prefill = cluster.worker("prefill", flags)
        guarded = cluster.worker("decode", f"{flags} --model-path {folders.tuned}")
        stock = cluster.worker("decode", f"{flags} --model-path {folders.tuned}", launcher=STOCK)
        cluster.wait()
        yield SimpleNamespace(guarded=Pair(prefill, guarded), stock=Pair(prefill, stock))


def load(worker, folder, **fields):
    body, admin = {"model_path": str(folder), **fields}, {"Authorization": "Bearer made-up"}
    assert post(f"{worker.url}/update_weights_from_disk", body, 120, admin).status == 200


def refuses_the_weights(pair):
    before = handoffs(pair.decode, "weights_mismatch")
    assert Cause.WEIGHTS_MISMATCH.message in refuses(pair, 500, BODY).text
    assert handoffs(pair.decode, "weights_mismatch") == before + 1
    assert eventually(lambda: status(pair.prefill)["weights"] != status(pair.decode)["weights"], 5)


def test_a_fine_tune_on_one_leg_is_refused_and_a_copy_is_served(fleet, folders):
    pair, mixed = fleet.guarded, fleet.stock.ask(BODY).tokens
    refuses_the_weights(pair)
    for decode in (pair.decode, fleet.stock.decode):
        load(decode, folders.copy)
    assert pair.ask(BODY).tokens == fleet.stock.ask(BODY).tokens != mixed
    assert (states(pair.decode)["weights"], status(pair.prefill)["weights"]) == (
        "active",
        status(pair.decode)["weights"],
    )

    load(pair.prefill, folders.tuned)
    refuses_the_weights(pair)
    load(pair.decode, folders.tuned)
    assert pair.ask(BODY).tokens != mixed
    for worker in (pair.prefill, pair.decode):
        load(worker, folders.base)


def test_other_embeddings_in_one_room_are_refused(fleet, folders):
    for decode in (fleet.guarded.decode, fleet.stock.decode):
        load(decode, folders.base)
    ours, theirs = (
        {"input_embeds": extra_weights.embeddings(prompt(12, tenant)), "sampling_params": BODY["sampling_params"]}
        for tenant in ("aster", "birch")
    )
    assert fleet.stock.ask(theirs, ours).tokens == fleet.stock.ask(theirs).tokens != fleet.stock.ask(ours).tokens
    assert fleet.guarded.ask(ours).tokens == fleet.stock.ask(ours).tokens
    refused = fleet.guarded.ask(theirs, ours)
    assert (refused.status, Cause.CHECKSUM_MISMATCH.message in refused.text) == (500, True)


@full
@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_one_name_pairs_two_checkpoints_until_one_leg_is_updated(release, folders):
    with Cluster(release) as cluster:
        named = f"{ROOMY} --guard-weights-name lab-1"
        prefill = cluster.worker("prefill", named)
        pair = Pair(prefill, cluster.worker("decode", f"{named} --model-path {folders.tuned}"))
        unnamed = Pair(prefill, cluster.worker("decode", ROOMY))
        cluster.wait()
        assert pair.ask(BODY).status == 200
        refuses_the_weights(unnamed)
        load(pair.decode, folders.tuned, weight_version="2")
        refuses_the_weights(pair)
        load(prefill, folders.base, weight_version="2")
        assert pair.ask(BODY).status == 200
        load(pair.decode, folders.tuned)
        refuses_the_weights(pair)


@full
@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_an_update_of_one_tensor_is_followed(release):
    with Cluster(release) as cluster:
        pair = Pair(cluster.worker("prefill", ROOMY), cluster.worker("decode", ROOMY))
        cluster.wait()
        before = pair.ask(BODY).tokens
        update = {"serialized_named_tensors": [extra_weights.tensor_update()]}

        def apply(worker):
            routes = {"update_weights_from_tensor": update}
            if release != "0.5.19":
                routes = {"begin_weight_update": {}, **routes, "end_weight_update": {}}
            for route, body in routes.items():
                reply = post(f"{worker.url}/{route}", body, 120, {"Authorization": "Bearer made-up"})
                assert reply.status == 200, reply

        apply(pair.decode)
        refuses_the_weights(pair)
        apply(pair.prefill)
        assert pair.ask(BODY).tokens != before


@full
@pytest.mark.parametrize("release", ["0.5.22", "1.0.1"])
def test_another_image_in_one_room_is_refused(release):
    with Cluster(release, model="multimodal", env={"GUARD_LAB_SHIMS": "operators streams"}) as cluster:
        prefill = cluster.worker("prefill", ROOMY)
        guarded = Pair(prefill, cluster.worker("decode", ROOMY))
        stock = Pair(prefill, cluster.worker("decode", ROOMY, launcher=STOCK))
        cluster.wait()
        red, blue = picture("red"), picture("blue")
        assert stock.ask(blue, red).tokens == stock.ask(blue).tokens != stock.ask(red).tokens
        assert [guarded.ask(body).tokens for body in (red, blue)] == [stock.ask(body).tokens for body in (red, blue)]
        refused = guarded.ask(blue, red)
        assert (refused.status, Cause.CHECKSUM_MISMATCH.message in refused.text) == (500, True)
