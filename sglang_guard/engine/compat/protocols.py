"""The parts of SGLang's objects that the guard relies on, as every supported release has them.

What only some releases have is read with getattr() in this package. `Any` marks an object that we merely pass on.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, Protocol

Indices = Any  # page or slot numbers, as a numpy array, a tensor or a list
Tensor = Any  # or a numpy array; we do not type-check against either library


class Named(Protocol):
    value: str


class ServerArgs(Protocol):
    host: str
    port: int
    allow_auto_truncate: bool
    admin_api_key: str | None
    api_key: str | None
    nnodes: int
    node_rank: int
    tokenizer_worker_num: int
    disaggregation_mode: str
    disaggregation_transfer_backend: str
    disaggregation_bootstrap_port: int
    skip_server_warmup: bool
    weight_version: str
    json_model_override_args: str | None

    def url(self) -> str: ...


class ModelConfig(Protocol):
    model_path: str
    context_len: int
    vocab_size: int


class Finish(Protocol):
    message: str
    status_code: int | None
    err_type: str | None


class Req(Protocol):
    """A request in a scheduler."""

    rid: str
    origin_input_ids: array[int]
    output_ids: array[int]
    bootstrap_host: str | None
    bootstrap_port: int | None
    bootstrap_room: int
    routing_key: str | None
    cache_salt: str | None
    extra_key: str | None
    skip_radix_cache_insert: bool
    lora_id: str | None
    session: Any
    grammar: Any
    sampling_params: Any
    input_embeds: list[list[float]] | None
    positional_embed_overrides: Any
    token_type_ids: list[int] | None
    hidden_states_tensor: Tensor
    output_ids_through_stop: Sequence[int]
    multimodal_inputs: Any
    return_logprob: bool
    is_retracted: bool
    finished_reason: Finish | None
    to_finish: Finish | None
    metadata_buffer_index: int
    disagg_decode_prefix_len: int
    disagg_kv_sender: Sender

    def finished(self) -> bool: ...
    def set_finish_with_abort(self, error_msg: str) -> None: ...


class KVArgs(Protocol):
    """The buffers that a rank has registered with its transfer back end."""

    page_size: int
    kv_data_ptrs: list[int]
    kv_data_lens: list[int]
    kv_item_lens: list[int]
    state_types: list[Named]
    state_data_ptrs: list[list[int]]
    state_data_lens: list[list[int]]
    state_item_lens: list[list[int]]


class KVManager(Protocol):
    kv_args: KVArgs
    request_status: dict[int, int]
    failure_records: dict[int, str]
    transfer_infos: dict[int, dict[str, Any]]  # on prefill: where each decode rank wants a room's KV
    rank_port: int
    dist_init_addr: str | None
    bootstrap_host: str
    bootstrap_port: int
    attn_tp_size: int
    attn_cp_size: int
    attn_tp_rank: int
    attn_cp_rank: int
    pp_rank: int
    attn_dp_rank: int
    system_dp_rank: int
    pp_size: int
    dcp_size: int
    dcp_rank: int

    def record_failure(self, bootstrap_room: int, failure_reason: str) -> None: ...
    def update_status(self, bootstrap_room: int, status: int) -> None: ...


class Sender(Protocol):
    bootstrap_room: int

    def abort(self) -> None: ...


class Receiver(Protocol):
    kv_mgr: KVManager
    bootstrap_room: int
    bootstrap_addr: str
    bootstrap_infos: list[dict[str, Any]] | None

    def poll(self) -> int: ...
    def abort(self) -> None: ...
    def clear(self) -> None: ...


class DecodeRequest(Protocol):
    req: Req
    kv_receiver: Receiver
    metadata_buffer_index: int


class MetadataBuffers(Protocol):
    bootstrap_room: Any  # a tensor with a row of eight 64-bit cells for each request


class Queue(Protocol):
    """One of the PD queues. Read its entries with compat.entries()."""

    queue: Any
    kv_manager: KVManager


class PreallocQueue(Queue, Protocol):
    num_reserved_decode_tokens: int

    def _allocatable_token_budgets(self, count_retracted: bool) -> int: ...


class OutputStreamer(Protocol):
    def stream_output(self, reqs: list[Req], return_logprob: bool) -> None: ...


class GrammarManager(Protocol):
    grammar_queue: Sequence[Req]


class Scheduler(Protocol):
    server_args: ServerArgs
    model_config: ModelConfig
    disaggregation_mode: Named
    transfer_backend: Named
    device: str
    device_module: Any
    forward_stream: Any
    schedule_stream: Any
    enable_overlap: bool
    chunked_prefill_size: int | None
    tp_worker: Any
    token_to_kv_pool_allocator: Any
    enable_hisparse: bool
    page_size: int
    max_req_len: int
    max_req_input_len: int
    max_total_num_tokens: int
    tree_cache: Any
    running_batch: Any
    waiting_queue: Any
    req_to_token_pool: Any
    req_to_metadata_buffer_idx_allocator: Any
    mm_receiver: object  # where requests wait for an encoder on another worker, if they do
    grammar_manager: GrammarManager
    output_streamer: OutputStreamer
    disagg_metadata_buffers: MetadataBuffers
    disagg_prefill_bootstrap_queue: Queue
    disagg_decode_prealloc_queue: PreallocQueue
    disagg_decode_transfer_queue: Queue


class AbortReq(Protocol):
    finished_reason: dict[str, Any] | None
    abort_message: str | None
    rid: str
    abort_all: bool


class ApiRequest(Protocol):
    """A request in a tokenizer. In a batch, each field is a list. An embedding has no bootstrap fields."""

    rid: str | list[str]
    is_single: bool
    batch_size: int
    parallel_sample_num: int
    input_ids: Any
    routing_key: str | None
    bootstrap_host: Any
    bootstrap_port: Any
    bootstrap_room: Any


class TokenizerManager(Protocol):
    server_args: ServerArgs
    model_config: ModelConfig
    disaggregation_mode: Named
    allow_auto_truncate: bool
    is_pause: bool
    served_model_name: str
    tokenizer: Any
    serving_chat_class: Any
    rid_to_state: dict[str, object]

    def _dispatch_to_scheduler(self, obj: object) -> None: ...


class TemplateManager(Protocol):
    chat_template_name: str | None
