"""A trainer and a generator take turns on one device, as in reinforcement learning. Each sleeps while the other works.

It needs transformers, and downloads nothing. It runs on a GPU if there is one, and otherwise on the CPU.
"""

import tallyalloc
import torch
from transformers import LlamaConfig, LlamaForCausalLM

tallyalloc.install()
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPE = {"vocab_size": 4000, "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2}


def new_model() -> LlamaForCausalLM:
    config = LlamaConfig(**SHAPE, num_attention_heads=8, initializer_range=0.1, attn_implementation="eager")
    return LlamaForCausalLM(config).to(DEVICE)


def main() -> None:
    show = tallyalloc.format_bytes
    torch.manual_seed(0)
    trained, served = new_model(), new_model().eval()
    optimizer = torch.optim.AdamW(trained.parameters(), lr=1e-4)

    for turn in range(1, 4):
        served.load_state_dict(trained.state_dict())
        asleep = tallyalloc.pause(trained, optimizer)
        prompts = torch.randint(SHAPE["vocab_size"], (2, 8)).to(DEVICE)
        tokens = served.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=6, pad_token_id=0)
        print(f"turn {turn}: generated {tokens[:, 8:].tolist()}")
        print(f"  in {show(tallyalloc.reserved(DEVICE))}, with {show(asleep)} of the trainer paused")

        # The generator gets new weights at its next turn, so its own need not be kept.
        asleep = tallyalloc.pause(served, keep=False)
        tallyalloc.resume(trained, optimizer)
        loss = trained(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"turn {turn}: trained at the loss {loss.item():.6f}")
        print(f"  in {show(tallyalloc.reserved(DEVICE))}, with {show(asleep)} of the generator paused")
        tallyalloc.resume(served)


if __name__ == "__main__":
    main()
