"""GPU forecasts against torch's own peak during plain Dataset.map. It needs a CUDA device, and no download.

python -m benchmarks.gpu
"""

import statistics
import sys

import torch
from datasets import Dataset

import memguard
from benchmarks import data

# layers, width, the median row's tokens, batch size
CASES = [
    (2, 512, 100, 1000),
    (6, 384, 40, 2000),
    (12, 768, 120, 512),
    (4, 1024, 200, 256),
    (2, 256, 20, 4000),
]


def workload(layers, width, median, device="cuda"):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, layers, enable_nested_tensor=False).to(device).eval()
    embedding = torch.nn.Embedding(1000, width).to(device)

    @torch.no_grad()
    def embed(batch):
        rows = [torch.tensor(ids) for ids in batch["ids"]]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
        return {"vector": encoder(embedding(ids), src_key_padding_mask=ids == 0)[:, 0].cpu().numpy()}

    lengths = data.heavy_tail(8000, median, 0.6, 384)
    return Dataset.from_dict({"ids": [list(range(1, length + 1)) for length in lengths]}), embed


def compare(layers, width, median, batch_size):
    dataset, embed = workload(layers, width, median)
    forecast = memguard.profile(dataset, embed, batched=True, batch_size=batch_size).as_written.gpu
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    dataset.map(embed, batched=True, batch_size=batch_size)
    return forecast, torch.cuda.max_memory_reserved()


def main():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device and a CUDA build of torch.")
    print(torch.cuda.get_device_name())
    errors = []
    for case in CASES:
        forecast, truth = compare(*case)
        dataset, on_cpu = workload(*case[:3], device="cpu")
        report = memguard.profile(dataset, on_cpu, batched=True, batch_size=case[3], gpu_memory_limit="80GB")
        errors.append(forecast.expected / truth - 1)
        print(
            f"{case}: reserved {truth / 1e6:,.0f} MB; forecast {errors[-1]:+.0%}, high {forecast.high / truth:.2f}x; "
            f"estimate from the CPU {report.as_written.gpu.expected / truth - 1:+.0%}"
        )
    print(f"median error {statistics.median(map(abs, errors)):.0%}")


if __name__ == "__main__":
    main()
