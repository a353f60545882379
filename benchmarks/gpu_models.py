"""Models built from their configurations, each with rows and a function that maps them. Nothing is downloaded."""

from dataclasses import dataclass

import torch
from datasets import Dataset
from transformers import (
    BertConfig,
    BertModel,
    LlamaConfig,
    LlamaForCausalLM,
    ResNetConfig,
    ResNetModel,
    ViTConfig,
    ViTModel,
    WhisperConfig,
    WhisperModel,
)

from benchmarks import data


@dataclass(frozen=True)
class Size:
    device: str
    width: int
    layers: int
    rows: float  # as a share of a workload's own batch

    @property
    def settings(self):
        return {
            "hidden_size": self.width,
            "intermediate_size": 4 * self.width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.width // 64,
        }


def _padded(batch, size, side="right"):
    rows = [torch.tensor(ids) for ids in batch["ids"]]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side).to(size.device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def _noise(batch, size, *shape):
    made = [torch.rand(shape, generator=torch.Generator().manual_seed(n)) for n in batch["n"]]
    return torch.stack(made).to(size.device)


def _pooled(model, inputs):
    return lambda batch: model(**inputs(batch)).last_hidden_state.flatten(2)[:, 0, :8]


def encoder(size, dtype=torch.float32, attention="sdpa"):
    model = BertModel(BertConfig(**size.settings, vocab_size=1000, attn_implementation=attention))
    return _pooled(model.to(size.device, dtype).eval(), lambda batch: _padded(batch, size))


def _llama(size, dtype):
    config = LlamaConfig(**size.settings, vocab_size=8000, pad_token_id=0, eos_token_id=None)
    return LlamaForCausalLM(config).to(size.device, dtype).eval()


def decoder(size, dtype=torch.float32):
    model = _llama(size, dtype)
    return lambda batch: model(**_padded(batch, size), use_cache=False).logits[:, 0, :8]


def generating(size):
    model = _llama(size, torch.float32)
    return lambda batch: model.generate(**_padded(batch, size, "left"), max_new_tokens=24)[:, -8:]


def vit(size):
    model = ViTModel(ViTConfig(**size.settings)).to(size.device).eval()
    return _pooled(model, lambda batch: {"pixel_values": _noise(batch, size, 3, 224, 224)})


def resnet(size):
    widths = [size.width // 4, size.width // 2]
    model = ResNetModel(ResNetConfig(hidden_sizes=widths, depths=[2, 2])).to(size.device).eval()
    return _pooled(model, lambda batch: {"pixel_values": _noise(batch, size, 3, 224, 224)})


def whisper(size):
    heads = size.width // 64
    config = WhisperConfig(
        d_model=size.width,
        encoder_layers=size.layers,
        encoder_attention_heads=heads,
        encoder_ffn_dim=4 * size.width,
        decoder_layers=1,
        decoder_attention_heads=heads,
    )
    model = WhisperModel(config).encoder.to(size.device).eval()
    return _pooled(model, lambda batch: {"input_features": _noise(batch, size, 80, 3000)})


# How to make the model, the median row's tokens (0 for images and audio), and the batch on a GPU.
WORKLOADS = {
    "encoder": (encoder, 80, 512),
    "encoder, short rows": (encoder, 16, 2000),
    "encoder, float16": (lambda size: encoder(size, torch.float16), 80, 1000),
    "encoder, eager attention": (lambda size: encoder(size, attention="eager"), 80, 256),
    "decoder": (decoder, 60, 256),
    "decoder, bfloat16": (lambda size: decoder(size, torch.bfloat16), 60, 512),
    "generate": (generating, 30, 256),
    "vit": (vit, 0, 256),
    "resnet": (resnet, 0, 256),
    "whisper": (whisper, 0, 96),
}


def workload(name, size):
    """The rows, the function and the batch size."""
    make, median, batch = WORKLOADS[name]
    torch.manual_seed(0)
    model, batch = make(size), max(round(batch * size.rows), 8)
    lengths = data.heavy_tail(2 * batch, median, 0.5, 4 * median) if median else []
    ids = {"ids": [[1 + (n + at) % 999 for at in range(length)] for n, length in enumerate(lengths)]}

    @torch.no_grad()
    def function(rows):
        return {"v": model(rows).to("cpu", torch.float32, copy=True).numpy()}  # a view would keep all of it

    return Dataset.from_dict(ids if median else {"n": range(2 * batch)}), function, batch
