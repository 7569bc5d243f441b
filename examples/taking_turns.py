"""A trainer and a generator take turns on one device, as in reinforcement learning. Each sleeps while the other works.

It runs on a GPU if there is one, and otherwise on the CPU.
"""

import tallyalloc
import torch

tallyalloc.install()
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 1024


def new_model() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, device=DEVICE) for _ in range(8)))


def generate(model: torch.nn.Module, cache: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return model(cache.normal_()[:64]).add_(1)


def main() -> None:
    show = tallyalloc.format_bytes
    # Libraries keep a workspace from their first call, which must not be paused with a region.
    new_model()(torch.ones(1, WIDTH, device=DEVICE)).sum().backward()
    tallyalloc.release()

    with tallyalloc.region("kv_cache"):
        cache = torch.empty(40_000, WIDTH, device=DEVICE)
    tallyalloc.pause("kv_cache", keep=False)
    with tallyalloc.region("trainer"):
        trained = new_model()
    with tallyalloc.region("generator"):
        served = new_model()
    optimizer = torch.optim.Adam(trained.parameters(), lr=1e-4)

    for turn in range(1, 4):
        tallyalloc.resume("generator")
        served.load_state_dict(trained.state_dict())
        asleep = tallyalloc.pause("trainer")
        tallyalloc.resume("kv_cache")
        samples = generate(served, cache)
        print(
            f"turn {turn}: generated in {show(tallyalloc.reserved(DEVICE))}, with {show(asleep)} of the trainer paused"
        )

        # The generator gets new weights at its next turn, so nothing of it has to be kept.
        tallyalloc.pause("kv_cache", keep=False)
        tallyalloc.pause("generator", keep=False)
        tallyalloc.resume("trainer")
        with tallyalloc.region("trainer"):
            for _ in range(4):
                optimizer.zero_grad()
                loss = torch.nn.functional.mse_loss(trained(samples), samples)
                loss.backward()
                optimizer.step()
        print(f"turn {turn}: trained in {show(tallyalloc.reserved(DEVICE))}, to the loss {loss.item():.3f}")

    peaks = tallyalloc.stats(DEVICE)
    print(f"\n{tallyalloc.breakdown()}\n")
    print(f"{show(peaks['peak_allocated'])} was live at most, and {show(peaks['peak_reserved'])} was reserved")


if __name__ == "__main__":
    main()
