"""Architectures that can be named with --model and need no download."""

from dataclasses import dataclass
from typing import Any

_SMOLLM2_TOKENIZER = "HuggingFaceTB/SmolLM2-135M"  # every size of SmolLM2 has the same one


@dataclass(frozen=True)
class Preset:
    model_type: str
    fields: dict[str, Any]
    tokenizer: str
    weights: str | None = None  # the Hub model that --pretrained loads


def _llama(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 8192}
    return sizes | {"rms_norm_eps": 1e-5, "tie_word_embeddings": True} | others


def _experts(count: int, *, top_k: int, width: int, balance_weight: float) -> dict[str, Any]:
    sizes = {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": width}
    return sizes | {"norm_topk_prob": True, "router_aux_loss_coef": balance_weight}


def _rope(theta: float, kind: str = "default", **others: float) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **others}}


def _released(model_type: str, name: str, fields: dict[str, Any]) -> Preset:
    return Preset(model_type, fields, tokenizer=name, weights=name)


_TINY = _llama(128, 384, 4, 4, 2, vocab_size=257, bos_token_id=256, eos_token_id=256)
_QWEN3_IDS = {"vocab_size": 151936, "bos_token_id": 151643, "eos_token_id": 151643}
_SMOLLM2_IDS = {"vocab_size": 49152, "bos_token_id": 0, "eos_token_id": 0}
_LLAMA3_IDS = {"vocab_size": 128256, "bos_token_id": 128000, "eos_token_id": 128001}
_LLAMA3_FREQUENCIES = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}

PRESETS = {
    "tiny": Preset("llama", _TINY, tokenizer="bytes"),
    "tiny-moe": Preset(
        "qwen3_moe", _TINY | {"head_dim": 32} | _experts(8, top_k=2, width=192, balance_weight=0.01), tokenizer="bytes"
    ),
    "gpt2-124m": _released(
        "gpt2",
        "openai-community/gpt2",
        {
            "vocab_size": 50304,  # 50,257 rounded up to a multiple of 128, for faster matrix multiplication
            "n_positions": 1024,
            "n_embd": 768,
            "n_layer": 12,
            "n_head": 12,
            "activation_function": "gelu_pytorch_tanh",  # GPT-2's own function, as one kernel
            "attn_pdrop": 0.0,
            "embd_pdrop": 0.0,
            "resid_pdrop": 0.0,
        },
    ),
    "llama-mini": Preset("llama", _llama(768, 3072, 16, 12, 6, **_SMOLLM2_IDS), tokenizer=_SMOLLM2_TOKENIZER),
    "smollm2-1.7b": Preset(
        "llama",
        _llama(2048, 8192, 24, 32, 32, **_SMOLLM2_IDS) | _rope(1.3e5),
        tokenizer=_SMOLLM2_TOKENIZER,
        weights="HuggingFaceTB/SmolLM2-1.7B",
    ),
    "llama3.2-1b": _released(
        "llama",
        "meta-llama/Llama-3.2-1B",
        _llama(2048, 8192, 16, 32, 8, max_position_embeddings=131072, **_LLAMA3_IDS)
        | _rope(5e5, "llama3", factor=32.0, **_LLAMA3_FREQUENCIES),
    ),
    "llama3-8b": _released(
        "llama",
        "meta-llama/Meta-Llama-3-8B",
        _llama(4096, 14336, 32, 32, 8, tie_word_embeddings=False, **_LLAMA3_IDS) | _rope(5e5),
    ),
    "qwen3-30b-a3b": _released(
        "qwen3_moe",
        "Qwen/Qwen3-30B-A3B-Base",
        _llama(2048, 6144, 48, 32, 4, head_dim=128, max_position_embeddings=32768, rms_norm_eps=1e-6, **_QWEN3_IDS)
        | {"tie_word_embeddings": False}
        | _rope(1e6)
        | _experts(128, top_k=8, width=768, balance_weight=0.001),
    ),
}
