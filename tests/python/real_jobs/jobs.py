"""Ordinary CUDA programs, which know nothing of tallyalloc or of the stand-in. Each returns its losses or tokens.

They are small in arithmetic, but have tensors of several pages, and sizes that change from step to step.
"""

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

Llama = transformers.LlamaForCausalLM
VOCABULARY = 2048


def language_model(**changes):
    shape = dict(hidden_size=64, intermediate_size=1024, num_hidden_layers=3, num_attention_heads=4) | changes
    configuration = transformers.LlamaConfig(vocab_size=VOCABULARY, attn_implementation="eager", **shape)
    torch.manual_seed(0)
    return Llama(configuration)


def batches(lengths, rows=8):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(VOCABULARY, (rows, length), generator=generator) for length in lengths]


def take_step(model, optimizer, tokens):
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def checkpointed_training():
    model = language_model().cuda().train()
    model.activation_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    return [take_step(model, optimizer, tokens.cuda()) for tokens in batches([96, 192, 64, 224, 128])]


def generation():
    """The default cache grows by concatenation, so every token asks for sizes that are new."""
    model = language_model(intermediate_size=128, head_dim=256, initializer_range=0.3).cuda().eval()
    answers = []
    for prompts in batches([40, 72], rows=16):
        prompts = prompts.cuda()
        options = dict(max_new_tokens=12, min_new_tokens=12, do_sample=False, pad_token_id=0)
        tokens = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
        answers += tokens[:, prompts.shape[1] :].flatten().tolist()
    return answers


def sharded_training():
    """One rank of two under FSDP2, which gathers and reduces on streams of its own."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    torch.cuda.set_device(0)
    mesh = init_device_mesh("cuda", (2,))
    model = language_model(hidden_size=128, intermediate_size=3072).train()
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    return [take_step(model, optimizer, tokens.cuda()) for tokens in batches([48, 128, 32, 96], rows=4)]


def offloaded_training():
    """Batches are prefetched on one side stream, and activations wait in pinned memory, by way of another."""
    model = language_model().cuda().train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    main, loading, offloading = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()

    def fetch(pinned, stream):
        with torch.cuda.stream(stream):
            return pinned.to("cuda", non_blocking=True)

    def hand_to_main(tensor, stream):
        main.wait_stream(stream)
        tensor.record_stream(main)
        return tensor

    def offload(activation):
        if activation.nbytes < 1 << 20 or not activation.is_contiguous():
            return activation
        pinned = torch.empty(activation.shape, dtype=activation.dtype, pin_memory=True)
        offloading.wait_stream(main)
        with torch.cuda.stream(offloading):
            pinned.copy_(activation, non_blocking=True)
        activation.record_stream(offloading)
        return (pinned,)

    def bring_back(saved):
        return hand_to_main(fetch(saved[0], offloading), offloading) if isinstance(saved, tuple) else saved

    losses, waiting = [], batches([96, 160, 64, 192])
    ahead = fetch(waiting.pop(0).pin_memory(), loading)
    while ahead is not None:
        tokens = hand_to_main(ahead, loading)
        ahead = fetch(waiting.pop(0).pin_memory(), loading) if waiting else None
        with torch.autograd.graph.saved_tensors_hooks(offload, bring_back):
            losses.append(take_step(model, optimizer, tokens))
    return losses


def training_in_a_pool():
    """Each step runs in a MemPool, which the weights are not in, and the cache is emptied after it."""
    model = language_model().cuda().train()
    optimizer, pool, losses = torch.optim.SGD(model.parameters(), lr=0.5), torch.cuda.MemPool(), []
    for tokens in batches([64, 128, 192, 96]):
        with torch.cuda.use_mem_pool(pool):
            loss = model(input_ids=tokens.cuda(), labels=tokens.cuda(), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        del loss
        torch.cuda.empty_cache()
    return losses


JOBS = {
    job.__name__: job
    for job in (checkpointed_training, generation, sharded_training, offloaded_training, training_in_a_pool)
}
