"""Processes a model one layer at a time, as a quantizer does, and shows memory going back at the threshold.

It runs on a GPU if there is one, and otherwise on the CPU.
"""

import tallyalloc
import torch

tallyalloc.install(release_threshold="160MiB")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 2048


def quantize(layer: torch.nn.Linear) -> torch.Tensor:
    with tallyalloc.tag("work"):
        weight = layer.weight.detach()
        steps = (weight / weight.abs().amax(dim=1, keepdim=True)).mul_(127).round_()
    with tallyalloc.tag("results"):
        return steps.to(torch.int8)


def main() -> None:
    show = tallyalloc.format_bytes
    tallyalloc.on_release(lambda it: print(f"  release on {it.device}: {show(it.returned)} went back"))
    with tallyalloc.tag("model"):
        layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False, device=DEVICE) for _ in range(12)]

    results = []
    while layers:
        results.append(quantize(layers.pop()))
        print(
            f"layer {len(results):2}: {show(tallyalloc.allocated(DEVICE))} live, "
            f"{show(tallyalloc.reserved(DEVICE))} held, {show(tallyalloc.freed(DEVICE))} freed since the last release"
        )
    print(f"\n{tallyalloc.breakdown()}\n\n{tallyalloc.summary()}")


if __name__ == "__main__":
    main()
