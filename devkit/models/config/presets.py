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
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        **others,
    }


def _experts(count: int, *, top_k: int, width: int, balance_weight: float) -> dict[str, Any]:
    return {
        "num_experts": count,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
        "router_aux_loss_coef": balance_weight,
    }


_BYTE_IDS = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256}
_QWEN3_IDS = {"vocab_size": 151936, "bos_token_id": 151643, "eos_token_id": 151643}
_SMOLLM2_IDS = {"vocab_size": 49152, "bos_token_id": 0, "eos_token_id": 0}
_LLAMA3_IDS = {"vocab_size": 128256, "bos_token_id": 128000, "eos_token_id": 128001}

PRESETS = {
    "tiny": Preset(
        "llama",
        _llama(128, 384, 4, 4, 2, max_position_embeddings=8192, **_BYTE_IDS),
        tokenizer="bytes",
    ),
    "tiny-moe": Preset(
        "qwen3_moe",
        _llama(128, 384, 4, 4, 2, head_dim=32, max_position_embeddings=8192, **_BYTE_IDS)
        | _experts(8, top_k=2, width=192, balance_weight=0.01),
        tokenizer="bytes",
    ),
    "gpt2-124m": Preset(
        "gpt2",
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
        tokenizer="openai-community/gpt2",
        weights="openai-community/gpt2",
    ),
    "llama-mini": Preset(
        "llama",
        _llama(768, 3072, 16, 12, 6, max_position_embeddings=8192, **_SMOLLM2_IDS),
        tokenizer=_SMOLLM2_TOKENIZER,
    ),
    "smollm2-1.7b": Preset(
        "llama",
        _llama(
            2048,
            8192,
            24,
            32,
            32,
            max_position_embeddings=8192,
            rope_parameters={"rope_type": "default", "rope_theta": 130000.0},
            **_SMOLLM2_IDS,
        ),
        tokenizer=_SMOLLM2_TOKENIZER,
        weights="HuggingFaceTB/SmolLM2-1.7B",
    ),
    "llama3.2-1b": Preset(
        "llama",
        _llama(
            2048,
            8192,
            16,
            32,
            8,
            max_position_embeddings=131072,
            rope_parameters={
                "rope_type": "llama3",
                "rope_theta": 500000.0,
                "factor": 32.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            },
            **_LLAMA3_IDS,
        ),
        tokenizer="meta-llama/Llama-3.2-1B",
        weights="meta-llama/Llama-3.2-1B",
    ),
    "llama3-8b": Preset(
        "llama",
        _llama(
            4096,
            14336,
            32,
            32,
            8,
            max_position_embeddings=8192,
            rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
            tie_word_embeddings=False,
            **_LLAMA3_IDS,
        ),
        tokenizer="meta-llama/Meta-Llama-3-8B",
        weights="meta-llama/Meta-Llama-3-8B",
    ),
    "qwen3-30b-a3b": Preset(
        "qwen3_moe",
        _llama(
            2048,
            6144,
            48,
            32,
            4,
            head_dim=128,
            rms_norm_eps=1e-6,
            max_position_embeddings=32768,
            rope_parameters={"rope_type": "default", "rope_theta": 1000000.0},
            tie_word_embeddings=False,
            **_QWEN3_IDS,
        )
        | _experts(128, top_k=8, width=768, balance_weight=0.001),
        tokenizer="Qwen/Qwen3-30B-A3B-Base",
        weights="Qwen/Qwen3-30B-A3B-Base",
    ),
}
