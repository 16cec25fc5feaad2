"""Time a few models in eager PyTorch and through `torch.compile`. It needs the torch extra.

    python benchmarks/torch_compile.py [--threads N] [--inductor]

Each figure is the median of calls made in turns, so that a change in the machine's load falls on
all alike. `mixed` has an op that runs in PyTorch, so the two pools of threads take turns in it.
"""

import argparse
import copy
import statistics
import time
import warnings

import torch
from torch import nn

from terrace.torch import FallbackWarning


class LogGamma(nn.Module):
    def forward(self, x):
        return torch.lgamma(x.sigmoid())


def models():
    def block(inputs, outputs):
        layers = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
        return nn.Sequential(*layers, nn.MaxPool2d(2))

    def mlp(middle):
        return nn.Sequential(nn.Linear(512, 2048), middle, nn.Linear(2048, 512))

    encoder = nn.TransformerEncoderLayer(512, 8, 2048, activation="gelu", batch_first=True)
    return {
        "tiny": (nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(1, 8)),
        "mlp": (mlp(nn.GELU()), torch.randn(64, 512)),
        "mixed": (mlp(LogGamma()), torch.randn(64, 512)),
        "encoder": (encoder, torch.randn(2, 128, 512)),
        "convolutions": (nn.Sequential(block(3, 64), block(64, 128)), torch.randn(1, 3, 96, 96)),
    }


def medians(functions, x, clock):
    times = {name: [] for name in functions}
    for _ in range(5):
        for name, function in functions.items():
            function(x)  # The first call of a turn also compiles, or wakes the threads.
            for _ in range(6):
                start = clock()
                function(x)
                times[name].append(clock() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--inductor", action="store_true", help="time the default back end too")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore", FallbackWarning)
    clock = time.thread_time if options.threads == 1 else time.perf_counter
    for name, (model, x) in models().items():
        torch.compiler.reset()
        functions = {
            "eager": model.eval(),
            "terrace": torch.compile(model, backend="terrace"),
        }
        functions["frozen"] = torch.compile(
            copy.deepcopy(model), backend="terrace", options={"frozen": True}
        )
        if options.inductor:
            functions["inductor"] = torch.compile(model)
        for function in functions.values():
            torch.testing.assert_close(function(x), model(x), rtol=1e-3, atol=1e-3)
        found = medians(functions, x, clock)
        print(f"{name:13}", *(f"{kind} {1e3 * each:8.3f} ms " for kind, each in found.items()))


if __name__ == "__main__":
    main()
