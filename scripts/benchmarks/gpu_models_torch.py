"""The steps of the GPU benchmark in `transformers`, with checkpointing and fused attention."""

import contextlib
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from gpu_models import FEATURES, LORA_RANK, NETWORKS, Sizes, input_shape
from long_models_torch import LSTMs, UNet
from torch.utils.checkpoint import checkpoint

LOSS_CHUNK = 1024  # positions
Built = tuple[Any, Callable[[torch.Tensor], torch.Tensor]]  # a model and its loss


def common(sizes: Sizes) -> dict[str, Any]:
    return {
        "vocab_size": sizes["vocabulary"],
        "hidden_size": sizes["width"],
        "intermediate_size": sizes["inner"],
        "num_attention_heads": sizes["heads"],
        "num_hidden_layers": sizes["layers"],
        "max_position_embeddings": sizes["length"],
        **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    }


def with_probe(model: Any) -> Built:
    def loss(ids: torch.Tensor) -> torch.Tensor:
        sequence = model(ids).last_hidden_state
        probe = torch.arange(sequence.shape[-1], device=ids.device).cos().to(sequence.dtype)
        return (sequence @ probe).float().square().mean()

    return model, loss


def bigbird(sizes: Sizes) -> Built:
    """Its block-sparse attention has no fused kernel."""
    own = {"block_size": sizes["block"], "attention_probs_dropout_prob": 0.0, "sep_token_id": 2}
    config = transformers.BigBirdConfig(**common(sizes), **own, use_cache=False)
    return with_probe(transformers.BigBirdModel(config, add_pooling_layer=False))


def modernbert(sizes: Sizes) -> Built:
    own = {"local_attention": sizes["window"], "cls_token_id": 1, "sep_token_id": 2}
    config = transformers.ModernBertConfig(**common(sizes), **own, attn_implementation="sdpa")
    return with_probe(transformers.ModernBertModel(config))


def smollm2(sizes: Sizes) -> Built:
    own = {"num_key_value_heads": sizes["key_heads"], "tie_word_embeddings": True}
    config = transformers.LlamaConfig(**common(sizes), **own, attn_implementation="sdpa")
    lora = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
    decoder, head = model.get_decoder(), model.get_output_embeddings()

    def total(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(head(hidden), labels, reduction="sum")

    def loss(ids: torch.Tensor) -> torch.Tensor:
        hidden = decoder(ids, use_cache=False).last_hidden_state.flatten(0, 1)
        chunks = (x.split(LOSS_CHUNK) for x in (hidden, ids.roll(-1, 1).flatten()))
        pairs = zip(*chunks, strict=True)
        return sum(checkpoint(total, *pair, use_reentrant=False) for pair in pairs) / ids.numel()

    return model, loss


def with_squares(model: Any) -> Built:
    return model, lambda x: model(x).float().square().mean()


BUILDERS = {
    **{"bigbird": bigbird, "modernbert": modernbert, "smollm2": smollm2},
    "unet": lambda sizes: with_squares(UNet(sizes["width"])),
    "lstm": lambda sizes: with_squares(LSTMs(FEATURES, sizes["width"])),
}


def measured(name: str, sizes: Sizes, repeats: int) -> dict[str, Any]:
    """Returns a step's median `seconds`, and on a GPU its `bytes` beyond weights and gradients."""
    has_gpu, is_mixed = torch.cuda.is_available(), sizes["precision"].startswith("mixed_")
    device = torch.device("cuda" if has_gpu else "cpu")
    dtype = getattr(torch, sizes["precision"].removeprefix("mixed_"))
    with device:
        model, loss = BUILDERS[name](sizes)
        if name in NETWORKS:
            given = torch.randn(input_shape(name, sizes))
        else:
            given = torch.randint(3, sizes["vocabulary"], (sizes["batch"], sizes["length"]))
            model.gradient_checkpointing_enable({"use_reentrant": False})
    model.to(torch.float32 if is_mixed else dtype).train()
    times, used = [], None
    for _ in range(repeats + 1):
        model.zero_grad()
        if has_gpu:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
        start = time.perf_counter()
        # Its cache would hold a rounded copy of every weight.
        autocast = torch.autocast(device.type, dtype, cache_enabled=False) if is_mixed else None
        with autocast or contextlib.nullcontext():
            value = loss(given)
        value.backward()
        if has_gpu:
            torch.cuda.synchronize()
            grads = sum(p.grad.nbytes for p in model.parameters() if p.grad is not None)
            used = torch.cuda.max_memory_allocated() - before - grads
        times.append(time.perf_counter() - start)
    del model, loss, value
    gc.collect()
    torch.cuda.empty_cache()
    return {"bytes": used, "seconds": statistics.median(times[1:])}
