"""Every key that a caller can choose, and every input that reaches a scheduler, has been judged for this release.

A failure here names something new in SGLang. Read what it does, protect it if need be, and add it below.
"""

import contextlib
import dataclasses
import importlib
import inspect
import re
import typing

import msgspec
import pydantic

from sglang_guard.engine import compat
from sglang_guard.engine.compat import messages
from sglang_guard.engine.hooks import patching
from sglang_guard.engine.tenants import keys, media, retention


def names(text):
    return set(text.split())


LIKE_A_KEY = re.compile(
    r"(^|_)(r?id|key|hash|salt|session|conversation|user|room|label|path|hint|store|uuid)(e?s)?(_|$)"
)

OPERATORS = "It acts on the whole worker, and must be closed to tenants"
ROUTES = {
    "It computes an answer, or describes the model": names("""
        / /api/chat /api/generate /api/show /api/tags /classify /detokenize /docs /docs/oauth2-redirect /encode
        /generate /get_load /get_model_info /get_weight_version /health /health_generate /invocations /model_info
        /openapi.json /parse_function_call /ping /ready /redoc /separate_reasoning /tokenize
        /v1/audio/transcriptions /v1/chat/completions /v1/classify /v1/completions /v1/decisions /v1/detokenize
        /v1/embeddings /v1/loads /v1/messages /v1/messages/count_tokens /v1/models /v1/models/{model:path}
        /v1/realtime /v1/rerank /v1/score /v1/systemone /v1/tokenize /v2/embed /vertex_generate /weight_version
    """),
    "It reaches what its caller's tenant keeps under a key": names("""
        /abort_request /close_session /open_session /v1/responses /v1/responses/{response_id}
        /v1/responses/{response_id}/cancel
    """),
    OPERATORS: names("""
        /add_external_corpus /begin_weight_update /checkpoint/prepare /checkpoint/restore /checkpoint/status
        /clear_hicache_storage_backend /configure_logging /continue_generation /destroy_weights_update_group
        /dump_expert_distribution_record /end_weight_update /flush_cache /freeze_gc /get_hicache_l3_cache_layout
        /guard/drill/disown /guard/drill/withhold /guard/release /guard/status
        /get_remote_instance_transfer_engine_info /get_server_info /get_weights_by_name /hicache/storage-backend
        /hicache/storage-backend/clear /init_weights_send_group_for_remote_instance /init_weights_update_group
        /is_scaling_elastic_ep /list_external_corpora /load_lora_adapter /load_lora_adapter_from_tensors
        /pause_generation /pd_role_switch /plugin_weight_update /release_memory_occupation
        /remote_instance_transfer_engine_info /remove_external_corpus /resume_memory_occupation /scale_elastic_ep
        /send_weights_to_remote_instance /server_info /set_internal_state /set_trace_level /slow_down
        /start_expert_distribution_record /start_profile /stop_expert_distribution_record /stop_profile
        /unified-cache/external-linker /unload_lora_adapter /update_weight_version /update_weights_from_disk
        /update_weights_from_distributed /update_weights_from_ipc /update_weights_from_tensor /weights_checker
    """),
}
KEYS = {
    "It gets the tenant's tag": names("""
        previous_response_id request_id response_id rid session_id session_params
    """),
    "It narrows the tenant's namespace": names("""
        cache_salt extra_key user
    """),
    "It is dropped": names("""
        mm_hashes
    """),
    "It stores a response under the tenant's own key": names("""
        store
    """),
    "It links the parts of one conversation, and selects nothing else": names("""
        call_id container_id file_id id tool_call_id tool_use_id
    """),
    "It holds tokens or a switch, or SGLang does not read it": names("""
        bootstrap_pair_key conversation_id embed_override_token_id input_ids key_order label_token_ids
        return_input_ids_in_sglext return_output_ids_in_sglext return_prompt_token_ids return_token_ids
        stop_token_ids token_ids_logprob token_ids_logprob_rows
    """),
    "It is common to all tenants, as docs/limits.md says": names("""
        action_id bootstrap_room content_hash custom_labels kv_hints lora_id lora_path message_id mm_content_hashes
        mm_routing_labels routing_key
    """),
}
INPUTS = {
    "It is in the cache key": names("""
        bidir_prefix_len cache_salt extra_key input_ids lora_id
    """),
    "Hashes of its content are in the cache key": names("""
        mm_data_mooncake mm_inputs
    """),
    "It changes the KV, so the request gets a key of its own": names("""
        input_embeds multi_item_delimiter_indices positional_embed_overrides
    """),
    "It follows from the tokens and the media": names("""
        input_text token_type_ids
    """),
    "It selects earlier tokens of the same tenant": names("""
        session_id session_params
    """),
    "It does not change the KV of given tokens": names("""
        bootstrap_host bootstrap_pair_key bootstrap_port bootstrap_room custom_logit_processor decision_layout
        decode_tp_size dimensions disagg_prefill_dp_rank encoder_urls encoding_format external_cache_hit_length
        external_cache_store_start filler_seed http_worker_ipc kv_hints logprob_start_len lora_name
        mm_routing_labels need_wait_for_mm_inputs no_logs num_items_assigned pp_prefetch_ticketed priority
        require_reasoning return_bytes return_entropy return_flat_raw_top_logprobs return_hidden_states
        return_indexer_topk return_logprob return_pooled_hidden_states return_routed_experts return_sampling_mask
        rid routed_dp_rank routed_experts_start_len routing_key sampling_logprobs_mode sampling_params stream
        time_stats token_ids_logprob token_ids_logprob_rows token_indices_to_pool top_logprobs_num
    """),
}


def routes(router):
    for route in router.routes:
        if hasattr(route, "original_router"):
            yield from routes(route.original_router)
        else:
            yield route


def fields_of(kind, seen):
    """The names of the fields of a request's type, and of every type within it."""
    for inner in typing.get_args(kind):
        yield from fields_of(inner, seen)
    if not inspect.isclass(kind) or typing.get_origin(kind) or kind in seen:
        return
    seen.add(kind)
    if issubclass(kind, pydantic.BaseModel):
        found = {name: field.annotation for name, field in kind.model_fields.items()}
    elif issubclass(kind, msgspec.Struct) or dataclasses.is_dataclass(kind):
        found = dict.fromkeys(getattr(kind, "__struct_fields__", None) or getattr(kind, "__dataclass_fields__", ()))
        with contextlib.suppress(NameError):
            found |= {name: hint for name, hint in typing.get_type_hints(kind).items() if name in found}
    else:
        return
    for name, inner in found.items():
        yield name
        yield from fields_of(inner, seen)


def unjudged(found, judged):
    return sorted(set(found).difference(*judged.values()))


def test_every_route_has_been_judged():
    assert unjudged((route.path for route in routes(importlib.import_module(compat.HTTP).app)), ROUTES) == []


def test_every_key_on_a_tenants_route_has_been_judged():
    found, seen = set(), set()
    for route in routes(importlib.import_module(compat.HTTP).app):
        if route.path not in ROUTES[OPERATORS] and hasattr(route, "dependant"):
            given = route.dependant
            found |= {each.name for each in (*given.path_params, *given.query_params, *given.header_params)}
            found.update(*(fields_of(each.field_info.annotation, seen) for each in given.body_params))
    assert {"rid", "previous_response_id", "response_id", "session_id", "user"} <= found
    assert unjudged(filter(LIKE_A_KEY.search, found), KEYS) == []


def test_every_input_of_a_scheduler_has_been_judged_for_what_it_does_to_the_kv():
    kinds = (compat.upstream(messages.IO, f"Tokenized{kind}ReqInput") for kind in ("Generate", "Embedding"))
    assert unjudged((name for kind in kinds for name in kind.__struct_fields__), INPUTS) == []


def test_the_hooks_fit():
    importlib.import_module(compat.HTTP)
    patches = [
        patch
        for kind in (keys.HttpKeys, retention.NoRetention, media.MediaShapes)
        for patch in patching.patches_of(kind)
    ]
    assert [problem for patch in patches if (problem := patch.problem())] == []
