"""Shrinks any transformers config to a few small layers, by the names of its fields and never by the model's."""

import re
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

Sizes = Mapping[str, int | None]  # by a pattern of fields' names; None leaves a field alone

NUM_LAYERS = 4

# The first pattern that matches a field's whole name gives its value.
_SIZES = {
    r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|num_blocks|depth": NUM_LAYERS,
    r"(mamba_)?(num_heads|n_heads)|n_mamba_heads|(\w+_)?(num|n)_(\w+_)?heads?|\w+_attention_heads": 4,
    r"hidden_size|d_model|n_embd|n_embed|dim|emb_dim|embed_dim|embedding_(dim|size)|word_embed_proj_dim": 64,
    r"lru_width|attention_hidden_size|(in|out)put_embedding_size|d_embed|pooler_hidden_size": 64,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
    r"(\w+_)?head_(dim|size)|d_head|d_kv|kv_channels": 16,
    r"\w*intermediate_size\w*|\w*ffn_(hidden_size|dim)|d_ff|dff|n_inner|d_inner|dim_ff": 32,
    r"\w+_lora_rank|\w*_rank|hidden_size_per_layer_input|(\w+_)?state_size|mamba_d_state": 16,
    r"\w*experts_per_tok\w*|moe_topk|moe_k|top_k_experts|num_selected_experts": 2,
    r"(\w+_)?(n|num)_shared_experts|(\w+_)?n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"(\w+_)?(n|num)_(\w+_)?experts|zero_expert_num": 4,
    r"\w+_layer_period|full_attention_interval|num_kv_shared_layers": 2,
    r"\w+_layer_offset": 1,
    r"sliding_window(_size)?|window_size|(\w+_)?chunk_size|attention_window_size|index_topk": 4,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 128,
}
# Fields depend on each other in ways that differ between families, so these are tried in turn.
VARIANTS = (
    {r"num_(key_value|kv)_heads": 2},
    {},
    {r"mamba_d_head|mamba_head_?dim": 32, r"mamba_d_ssm": 128},
    {r"head_dim": 8},
    {r"\w*experts_per_tok\w*": 1, r"num_(key_value|kv)_heads": 2},
    {r"(\w+_)?index(er)?_\w*heads": 1},
    {r"head_dim": 32},
    {r"(\w+_)?head_dim": None},
    {r"(num|n)_(hidden_)?layers?": None},
    {r"(\w+_)?(head_dim|rank)": None, r"hidden_size": 256},
)


def shrunk(config_class: type[PreTrainedConfig], variant: Sizes, vocabulary: int) -> PreTrainedConfig:
    sizes = {r"(\w+_)?vocab(_size)?(_per_layer_input)?": vocabulary, **variant}
    sizes |= {pattern: size for pattern, size in _SIZES.items() if pattern not in sizes}
    return config_class(**_changes(config_class(), sizes))


def _changes(default: PreTrainedConfig, sizes: Sizes) -> dict[str, Any]:
    fields = {name: value for name, value in vars(default).items() if not name.startswith("_")}
    changes = {}
    for name, value in fields.items():
        size = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, PreTrainedConfig):
            changes[name] = type(value)(**_changes(value, sizes))
        elif type(value) is int and re.search(r"token_(id|index)$", name):
            changes[name] = min(value, 3)
        elif type(value) is float and name in ("initializer_range", "init_std"):
            changes[name] = min(value, 0.02)  # larger weights make training chaotic
        elif size is not None and _is_a_size(name, value):
            changes[name] = size
    changes |= _per_layer_lists(default, fields, changes)
    return changes | ({"is_decoder": True} if "is_decoder" in fields else {})


def _is_a_size(name: str, value: object) -> bool:
    """Zero switches a part off, and so does None, except where it is a size that has no default."""
    if value is None:
        return bool(re.search(r"experts|heads$|head_dim|vocab", name))
    return type(value) is int and value > 0


def _per_layer_lists(default: PreTrainedConfig, fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Keep one layer of each kind, so that a hybrid model stays one."""
    before = getattr(default, "num_hidden_layers", None)
    lists = {name: value for name, value in fields.items() if isinstance(value, list | tuple) and len(value) == before}
    if not lists or not any(re.search("layer|blocks|depth", name) and changes[name] == NUM_LAYERS for name in changes):
        return {}
    kinds = [repr([values[index] for values in lists.values()]) for index in range(before)]
    firsts = sorted({kinds.index(kind) for kind in kinds})
    picked = (firsts * NUM_LAYERS)[:NUM_LAYERS]
    return {
        name: [min(values[i], 32) if type(values[i]) is int else values[i] for i in picked]
        for name, values in lists.items()
    }
